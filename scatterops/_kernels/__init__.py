"""Kernels and their launchers. They see addresses, sizes and strides, never an array library."""
