"""Parsers from cell text to numbers, dates and level keys."""
