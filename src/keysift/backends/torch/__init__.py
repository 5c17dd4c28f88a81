"""PyTorch tensors: eager, on a GPU and traced."""
