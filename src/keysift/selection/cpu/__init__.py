"""Top-k on the CPU."""
