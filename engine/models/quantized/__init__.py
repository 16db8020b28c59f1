"""Quantized folders, whose matrices are read as `Quantized`, and our own way of rounding to four bits."""
