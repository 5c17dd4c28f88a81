import pytest


@pytest.fixture
def torch():
    """PyTorch, on a GPU with room for the largest of these tests."""
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_properties(0).total_memory < 39 << 30:
        pytest.skip("needs a GPU of 40 GB")
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield torch
    torch.cuda.empty_cache()
