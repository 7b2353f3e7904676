"""The steps that `fit` strings together."""
