"""Random data, and the helpers that peers and checks share.

PyTorch has few kernels for uint16, uint32 and uint64. Wherever order matters, such data has its top bit clear, and
peers read it as signed at no cost.
"""

import functools
import math

import numpy as np
import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# The four common dtypes are drawn twice as often as the others.
DTYPES = (*INTEGERS, *FLOATS, *(torch.int32, torch.int64, torch.bfloat16, torch.float32))
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PATTERNS = ("random", "random", "ties", "ascending")
_PLAIN = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64, torch.bool: torch.uint8}


def plain(tensor):
    """Returns a view in a dtype for which PyTorch has all its kernels."""
    return tensor.view(_PLAIN[tensor.dtype]) if tensor.dtype in _PLAIN else tensor


def wide(tensor):
    return plain(tensor).to(torch.float64 if tensor.is_floating_point() else torch.int64)


def random_data(shape, dtype, device, pattern="random"):
    """Returns Gaussian floats or uniform integers; or those sorted along the last axis; or 16 distinct values."""
    stored = _PLAIN.get(dtype, dtype)
    if pattern == "ties" or dtype == torch.bool:
        data = torch.randint(2 if dtype == torch.bool else 16, shape, device=device).to(stored)
    elif dtype.is_floating_point:
        data = torch.randn(shape, device=device, dtype=torch.promote_types(dtype, torch.float32)).to(dtype) + 0.0
    else:
        ends = torch.iinfo(stored)
        data = torch.randint(ends.min + 1 if dtype.is_signed else 1, ends.max, shape, device=device, dtype=stored)
    return (data.sort().values if pattern == "ascending" else data).view(dtype)


def random_values(draw, most=64, dtypes=(*DTYPES, torch.bool)):
    """Draws the values' dtype and inner shape."""
    width = draw.width("value width", most, 0.35)
    return draw.choice("values", dtypes), (width,) if width > 1 else ()


def worst(dtype, largest):
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


def joined(old, new):
    return torch.cat([old, new]) if len(old) else new


def clone(tensor):
    return None if tensor is None else plain(tensor).clone().view(tensor.dtype)


def reverse(keys):
    """Returns a tensor or NumPy array whose order is the opposite."""
    return -keys if (keys.is_floating_point() if torch.is_tensor(keys) else keys.dtype.kind == "f") else ~keys


@functools.lru_cache(8)
def _columns(count, device):
    return torch.arange(count, device=device)


def take(values, index):
    """Returns `values[index]`. Short rows move as a few wide words, since PyTorch's row gather is slow for them."""
    row_bytes = math.prod(values.shape[1:]) * values.itemsize
    if values.ndim == 1 or row_bytes >= 512:
        return plain(values)[index]
    word = {**WORDS, 16: torch.complex128}[math.gcd(row_bytes, 16)]
    words = values.flatten(1).view(word)
    count = words.shape[1]
    taken = words[:, 0][index][..., None] if count == 1 else words[index[..., None], _columns(count, values.device)]
    return plain(taken.reshape(-1).view(values.dtype)).view(*index.shape, *values.shape[1:])


def in_numpy(function):
    """Returns the function as one that takes CPU tensors."""
    return lambda *inputs: function(*(None if each is None else plain(each).numpy() for each in inputs))


def numpy_holds(draw, *dtypes):
    """Says whether a case has peers in NumPy, which lacks bfloat16."""
    return draw.on_cpu and torch.bfloat16 not in dtypes


def as_tensor(array):
    return plain(array if torch.is_tensor(array) else torch.from_numpy(np.array(array)))


def assert_equal(result, expected, what):
    result = as_tensor(result)
    assert result.shape == expected.shape, f"{what}: the shape is {tuple(result.shape)}, not {tuple(expected.shape)}"
    wrong = int((wide(result) != wide(expected)).sum())
    assert not wrong, f"{what}: {wrong:,} of {expected.numel():,} are wrong"
