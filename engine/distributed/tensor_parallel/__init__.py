"""Tensor parallelism: one engine across several ranks."""
