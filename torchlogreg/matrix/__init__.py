"""Datasets, design matrices, and their standardized products on the CPU and on CUDA devices."""
