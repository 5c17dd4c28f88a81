"""The CPU kernels of eviction, and their launchers."""
