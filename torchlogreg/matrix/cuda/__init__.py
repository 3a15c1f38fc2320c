"""Matrices and kernels for CUDA devices. `TorchMatrix` also runs on the CPU."""
