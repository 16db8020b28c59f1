"""Packaging a model and running TorchServe around it."""
