"""CPU kernels, compiled for the host by Numba."""
