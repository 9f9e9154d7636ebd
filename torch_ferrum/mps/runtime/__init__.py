"""Compiles and launches shaders, and knows the device."""
