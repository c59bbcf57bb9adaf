"""Per-image predictions become tables, intervals, verdicts and the scorecard (no torch)."""
