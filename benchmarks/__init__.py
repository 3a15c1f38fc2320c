"""Races against other libraries. Start them with `benchmarks/run`."""
