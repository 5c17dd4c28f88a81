"""Merges against cub::DeviceMerge, and against concatenating and sorting. The limit is a copy of the same bytes."""

import ctypes
import functools

import numpy as np
import torch

import keysift as ks
from benchmarks import harness
from benchmarks.harness import LIMIT, OURS, Case, Result


def sorted_keys(shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device="cuda").sort().values
    return torch.randint(-(2**62), 2**62, shape, dtype=dtype, device="cuda").sort().values


def cat_and_sort(a, b):
    return torch.cat([a, b], -1).sort(stable=True)


def cub_merge(a, b, with_index):
    """A call that merges with CUB into outputs and a workspace made beforehand; `None` without nvcc."""
    if not (library := harness.driver("cub_driver.cu")):
        return None
    function = getattr(library, f"merge_{str(a.dtype).removeprefix('torch.')}")
    function.restype, function.argtypes = ctypes.c_int64, [ctypes.c_void_p] * 11
    n, m = len(a), len(b)
    keys, positions = a.new_empty(n + m), torch.arange(n + m, dtype=torch.int32, device="cuda")
    index = torch.empty_like(positions)

    def run(workspace, nbytes):
        inputs = a.data_ptr(), positions.data_ptr(), n, b.data_ptr(), positions[n:].data_ptr(), m
        outputs = keys.data_ptr(), index.data_ptr() if with_index else None
        needed = function(workspace, nbytes, *inputs, *outputs, harness.current_stream())
        assert needed >= 0, "CUB reported an error"
        return needed

    workspace = a.new_empty(run(None, 0), dtype=torch.uint8)

    def call():
        run(workspace.data_ptr(), len(workspace))
        return keys

    return call


def against_cub(inputs, with_index):
    a, b = inputs()
    expected = cat_and_sort(a, b)
    ours = functools.partial(ks.merge, a, b, return_index=with_index, index_dtype=torch.int32)
    assert torch.equal(ours().keys if with_index else ours(), expected.values)
    assert not with_index or torch.equal(ours().index.long(), expected.indices)
    cub = cub_merge(a, b, with_index)
    assert cub is None or torch.equal(cub(), expected.values)
    nbytes = (len(a) + len(b)) * (2 * a.itemsize + 4 * with_index)
    return Result(
        {OURS: harness.gpu_time(ours), "CUB": cub and harness.gpu_time(cub), LIMIT: harness.copy_time(nbytes)}
    )


def against_sort(shape):
    a, b = sorted_keys(shape), sorted_keys(shape)
    assert all(map(torch.equal, ks.merge(a, b), cat_and_sort(a, b)))
    return Result(
        {
            OURS: harness.gpu_time(lambda: ks.merge(a, b)),
            "torch cat + sort": harness.gpu_time(lambda: cat_and_sort(a, b)),
            LIMIT: harness.copy_time(2 * a.numel() * (4 + 4 + 8)),
        }
    )


def by_key(n, leaves):
    def side():
        values = tuple(torch.randint(99, (n, *inner), dtype=dtype, device="cuda") for dtype, inner in leaves)
        return sorted_keys((n,)), values

    (a, a_values), (b, b_values) = side(), side()

    def sort_and_gather():
        keys, index = cat_and_sort(a, b)
        return keys, [torch.cat(pair)[index] for pair in zip(a_values, b_values, strict=True)]

    ours = functools.partial(ks.merge_by_key, a, a_values, b, b_values)
    (keys, values), (expected_keys, expected_values) = ours(), sort_and_gather()
    assert torch.equal(keys, expected_keys) and all(map(torch.equal, values, expected_values))
    return Result(
        {
            OURS: harness.gpu_time(ours),
            "torch cat + sort + gather": harness.gpu_time(sort_and_gather),
            LIMIT: harness.copy_time(2 * sum(array.nbytes for array in (keys, *values))),
        }
    )


def against_numpy(n):
    a, b = np.sort(np.random.default_rng(0).standard_normal((2, n), np.float32))

    def sort_and_take():
        both = np.concatenate([a, b])
        index = both.argsort(kind="stable")
        return both.take(index), index

    assert all(map(np.array_equal, ks.merge(a, b), sort_and_take()))
    times = {OURS: harness.wall_time(lambda: ks.merge(a, b)), "NumPy argsort + take": harness.wall_time(sort_and_take)}
    return Result(times, "wall")


def cases():
    def random(n, m, dtype=torch.float32):
        return lambda: (sorted_keys((n,), dtype), sorted_keys((m,), dtype))

    inputs = {f"2 × 2^{power} float32": random(2**power, 2**power) for power in (13, 20, 24, 26)}
    inputs["2 × 2^24 int64"] = random(2**24, 2**24, torch.int64)
    inputs["2^25 + 2^12 float32"] = random(2**25, 2**12)
    inputs["2 × 2^24 float32, all equal"] = lambda: torch.ones(2, 2**24, device="cuda")
    for name, make in inputs.items():
        yield Case(f"merge {name}, keys only", functools.partial(against_cub, make, False))
        yield Case(f"merge {name}, int32 index", functools.partial(against_cub, make, True))
    for name, shape in ("2^24", (2**24,)), ("[4096, 4096]", (4096, 4096)), ("[2^20, 16]", (2**20, 16)):
        yield Case(f"merge 2 × {name} float32, int64 index", functools.partial(against_sort, shape))
    three_leaves = [(torch.uint8, (16,)), (torch.float32, ()), (torch.int16, (3,))]
    yield Case("merge_by_key 2 × 2^22, uint8 [16], float32 and int16 [3]", lambda: by_key(2**22, three_leaves))
    yield Case("merge_by_key 2 × 2^13, float32 [4096]", lambda: by_key(2**13, [(torch.float32, (4096,))]))
    yield Case("merge 2 × 4M float32, int64 index", lambda: against_numpy(4_000_000), "cpu")
