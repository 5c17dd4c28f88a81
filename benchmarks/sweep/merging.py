"""Merges, against a sort of the concatenation and against ranks from binary searches."""

import math

import numpy as np
import torch

import keysift as ks
from benchmarks.sweep.cases import Job
from benchmarks.sweep.tensors import (
    DTYPES,
    assert_equal,
    in_numpy,
    numpy_holds,
    plain,
    random_data,
    random_values,
    reverse,
    take,
    wide,
)


def sorted_inputs(draw, width=1):
    size, dtype, descending = draw.size("keys", width), draw.choice("dtype", DTYPES), draw.flag("descending", 0.3)
    rows = draw.width("rows", size // 2, 0.4)
    length = max(2, size // rows)
    shorter = length // 2 if draw.flag("equal lengths") else draw.log("shorter", 1, length // 2)
    n = shorter if draw.flag("a is shorter") else length - shorter
    pattern = draw.choice("pattern", ("random", "random", "ties", "ascending"))
    keys = plain(random_data((rows, length) if rows > 1 else (length,), dtype, draw.device, pattern))
    a, b = (part.sort(descending=descending).values.contiguous().view(dtype) for part in keys.tensor_split([n], -1))
    return a, b, descending


def merged(a, b, descending):
    return torch.cat([wide(a), wide(b)], -1).sort(descending=descending, stable=True)


def by_sorting(a, b, descending):
    return torch.cat([plain(a), plain(b)], -1).sort(descending=descending, stable=True)


def by_searching(a, b, descending, return_index=True):
    a, b = plain(a), plain(b)
    (first, second), n = (reverse(a), reverse(b)) if descending else (a, b), a.shape[-1]
    positions = torch.arange(n + b.shape[-1], device=a.device)
    of_a = torch.searchsorted(second, first) + positions[:n]
    of_b = torch.searchsorted(first, second, right=True) + positions[: b.shape[-1]]
    keys = a.new_empty(*a.shape[:-1], len(positions)).scatter_(-1, of_a, a).scatter_(-1, of_b, b)
    if not return_index:
        return keys, None
    index = torch.empty_like(keys, dtype=torch.int64).scatter_(-1, of_a, positions[:n].expand_as(a))
    return keys, index.scatter_(-1, of_b, positions[n:].expand_as(b))


def by_numpy(a, b, descending, return_index=True):
    """NumPy's stable sort finds the two runs, and merges them."""
    keys = np.concatenate([a, b], -1)
    if not return_index:
        keys.sort(kind="stable")
        return np.flip(keys, -1) if descending else keys, None
    index = np.argsort(reverse(keys) if descending else keys, kind="stable")
    return np.take_along_axis(keys, index, -1), index


def merge(draw):
    a, b, descending = sorted_inputs(draw)
    index_dtype = draw.choice("index", (None, torch.int32, torch.int64))
    indexed = index_dtype is not None

    def ours(a, b):
        result = ks.merge(a, b, descending=descending, return_index=indexed, index_dtype=index_dtype, check=False)
        return result if indexed else (result, None)

    def check(result, _):
        keys, index = merged(a, b, descending)
        assert_equal(result[0], keys, "keys")
        if indexed:
            assert_equal(result[1], index, "index")

    peers = {
        "torch.sort": lambda a, b: by_sorting(a, b, descending),
        "torch.searchsorted": lambda a, b: by_searching(a, b, descending, indexed),
    }
    if numpy_holds(draw, a.dtype):
        peers["NumPy"] = in_numpy(lambda a, b: by_numpy(a, b, descending, indexed))
    return Job((a, b), ours, peers, check)


def merge_by_key(draw):
    (dtype, inner), leaves = random_values(draw), draw.width("leaves", 4, 0.25)
    a, b, descending = sorted_inputs(draw, leaves * math.prod(inner))
    values = [random_data((*keys.shape, *inner), dtype, draw.device) for keys in (a, b) for _ in range(leaves)]
    axis, length = a.ndim - 1, a.shape[-1] + b.shape[-1]
    starts = torch.arange(len(a), device=draw.device)[:, None] * length if axis else None

    def pairs(values):
        return zip(values[:leaves], values[leaves:], strict=True)

    def ours(a, b, *values):
        return ks.merge_by_key(a, values[:leaves], b, values[leaves:], descending=descending, check=False)

    def carrying(order):
        def call(a, b, *values):
            keys, index = order(a, b, descending)
            index = index + starts if axis else index
            return keys, [take(torch.cat([plain(x), plain(y)], axis).flatten(0, axis), index) for x, y in pairs(values)]

        return call

    def with_numpy(a, b, *values):
        keys, index = by_numpy(a, b, descending)
        index = index + starts.numpy() if axis else index
        return keys, [np.concatenate(pair, axis).reshape(-1, *inner).take(index, 0) for pair in pairs(values)]

    def check(result, _):
        keys, index = merged(a, b, descending)
        assert_equal(result[0], keys, "keys")
        for leaf, (x, y) in zip(result[1], pairs(values), strict=True):
            both = torch.cat([plain(x), plain(y)], axis)
            assert_equal(leaf, both.take_along_dim(index[..., None] if inner else index, axis), "values")

    peers = {"torch.sort": carrying(by_sorting), "torch.searchsorted": carrying(by_searching)}
    if numpy_holds(draw, a.dtype, dtype):
        peers["NumPy"] = in_numpy(with_numpy)
    return Job((a, b, *values), ours, peers, check)


OPERATIONS = (merge, merge_by_key)
