"""The CPU back end: C++ kernels, and the planners that launch them."""
