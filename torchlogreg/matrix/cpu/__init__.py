"""`CpuMatrix` and its numba kernels."""
