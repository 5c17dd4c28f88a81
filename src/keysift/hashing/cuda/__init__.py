"""Runs the operations on a table on a GPU."""
