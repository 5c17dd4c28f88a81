"""The stable sort and the Merge Path search that the families share, for the GPU."""
