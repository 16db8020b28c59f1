"""Distils speculative heads from a model's own replies."""
