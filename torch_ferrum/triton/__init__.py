"""Triton kernels and their planners: the CUDA back end."""
