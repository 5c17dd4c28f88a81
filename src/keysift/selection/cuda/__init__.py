"""Top-k on a GPU."""
