"""JAX arrays, and the handlers through which XLA runs an operation."""
