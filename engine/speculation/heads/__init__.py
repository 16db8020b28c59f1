"""Drafters that are trained on top of the target's hidden states."""
