"""How a network is run: tuning, rewriting, kernels, graphs, predicting. It knows no Classifier."""
