"""Partitions a batch on a GPU."""
