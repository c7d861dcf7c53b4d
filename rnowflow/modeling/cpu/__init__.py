"""Fused layers and kernels for CPUs."""
