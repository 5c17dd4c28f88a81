"""Compiling, caching and launching kernels. Knows no array library and no family of operations."""
