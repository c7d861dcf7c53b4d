"""Attention and normalisation kernels for CUDA devices."""
