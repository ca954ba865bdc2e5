"""Triton kernels for CUDA. Each module is imported only when its kernel is tried, since a CPU build has no Triton."""
