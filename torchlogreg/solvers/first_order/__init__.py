"""Solvers that use only gradients."""
