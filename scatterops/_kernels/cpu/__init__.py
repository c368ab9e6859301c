"""Vectorised, prefetching, parallel kernels for the CPU."""
