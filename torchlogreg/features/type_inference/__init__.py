"""Inference of each column's type from its training rows."""
