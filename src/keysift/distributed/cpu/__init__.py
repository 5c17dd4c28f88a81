"""Partitions a batch on the CPU."""
