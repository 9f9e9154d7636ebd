"""Compiles and launches kernels, and knows the card."""
