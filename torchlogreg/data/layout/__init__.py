"""Locating the header, data rows, subtotals and footer in a text file or worksheet."""
