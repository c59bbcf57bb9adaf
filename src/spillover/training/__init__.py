"""One training loop. A method is only how it perturbs a batch."""
