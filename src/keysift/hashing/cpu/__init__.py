"""Runs the operations on a table on the CPU."""
