"""The CUDA kernels of eviction, and their planners."""
