"""Triton kernels for dense rows on a CUDA device. Importing a module here imports Triton."""
