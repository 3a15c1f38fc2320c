"""Fits on a GPU: `make bench-cuda`. It needs only the environment of the project."""
