"""The sampler on a GPU."""
