"""Faster kernels for CPUs. They change results only by rounding."""
