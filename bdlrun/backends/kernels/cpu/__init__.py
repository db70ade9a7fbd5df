"""Numba kernels, with rows laid along vector lanes."""
