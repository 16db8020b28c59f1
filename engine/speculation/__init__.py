"""Speculative decoding: drafters propose trees of tokens, and one verifier keeps the output exact."""
