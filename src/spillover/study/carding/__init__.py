"""From a file of weights, and images that it knows, to its model card."""
