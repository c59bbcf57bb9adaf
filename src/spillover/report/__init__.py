"""Tables and figures become report.html, and files fit to publish (no torch)."""
