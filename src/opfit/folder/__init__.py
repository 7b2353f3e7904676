"""The folder that `fit` writes and `run` reads."""
