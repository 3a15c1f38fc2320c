"""Delimited text: from bytes to blocks of lines, and from those to columns of strings."""
