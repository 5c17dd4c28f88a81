"""What CPU kernels share: Numba, the thread pool and their common helpers."""
