"""Conversion of files, data frames and built-in data sets to `Table`s. Start at `read`."""
