"""Partitions, process groups, the disk cache, threads, memory limits and signals."""
