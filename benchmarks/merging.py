"""Merges against cub::DeviceMerge, and against concatenating and sorting. The limit is a copy of the same bytes."""

import functools

import numpy as np
import torch

import keysift as ks
from benchmarks import harness
from benchmarks.drivers import Driver
from benchmarks.harness import LIMIT, OURS, Case, Result

CUB = Driver("cub_merge.cu", headers=("CCCL_INCLUDE", "cub/device/device_merge.cuh"))


def sorted_keys(shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device="cuda").sort().values
    return torch.randint(-(2**62), 2**62, shape, dtype=dtype, device="cuda").sort().values


def cat_and_sort(a, b):
    return torch.cat([a, b], -1).sort(stable=True)


def in_turn(merge, inputs):
    return harness.gpu_time([functools.partial(merge, *pair) for pair in inputs])


def past_l2(a, b):
    return [(a, b), *((a.clone(), b.clone()) for _ in range(harness.copies_past_l2(a.nbytes + b.nbytes) - 1))]


def cub_time(inputs, with_index, expected):
    """CUB counts the positions with an iterator, and writes to outputs and a workspace that were made beforehand."""
    keys, index = torch.empty_like(expected.values), torch.empty_like(expected.indices, dtype=torch.int32)
    function = f"merge_{str(keys.dtype).removeprefix('torch.')}"

    def merge(workspace, nbytes, a, b):
        return CUB.call(function, workspace, nbytes, a, len(a), b, len(b), keys, index if with_index else 0)

    workspace = keys.new_empty(merge(0, 0, *inputs[0]), dtype=torch.uint8)
    time = in_turn(functools.partial(merge, workspace, len(workspace)), inputs)
    assert torch.equal(keys, expected.values)
    if with_index:  # CUB does not promise an order among equal keys.
        assert torch.equal(torch.cat(inputs[0])[index.long()], keys) and index.sort().values.diff().eq(1).all()
    return time


def against_cub(make, with_index):
    a, b = make()
    inputs, expected = past_l2(a, b), cat_and_sort(a, b)
    ours = functools.partial(ks.merge, return_index=with_index, index_dtype=torch.int32)
    assert torch.equal(ours(a, b).keys if with_index else ours(a, b), expected.values)
    assert not with_index or torch.equal(ours(a, b).index.long(), expected.indices)
    result = Result({OURS: in_turn(ours, inputs)}).beside("CUB", cub_time, inputs, with_index, expected)
    return result.beside(LIMIT, harness.copy_time, (len(a) + len(b)) * (2 * a.itemsize + 4 * with_index), len(inputs))


def against_sort(shape):
    a, b = sorted_keys(shape), sorted_keys(shape)
    assert all(map(torch.equal, ks.merge(a, b), cat_and_sort(a, b)))
    inputs = past_l2(a, b)
    result = Result({OURS: in_turn(ks.merge, inputs)}).beside("torch cat + sort", in_turn, cat_and_sort, inputs)
    return result.beside(LIMIT, harness.copy_time, 2 * a.numel() * (4 + 4 + 8))


def by_key(n, leaves):
    def side():
        values = tuple(torch.randint(99, (n, *inner), dtype=dtype, device="cuda") for dtype, inner in leaves)
        return sorted_keys((n,)), values

    (a, a_values), (b, b_values) = side(), side()

    def gather(index):
        return [harness.as_rows(torch.cat(pair), index) for pair in zip(a_values, b_values, strict=True)]

    def sort_and_gather():
        keys, index = cat_and_sort(a, b)
        return keys, gather(index)

    def cub_and_gather_time():
        merged, index = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int32)
        arguments = a, n, b, n, merged, index
        workspace = keys.new_empty(CUB.call("merge_float32", 0, 0, *arguments), dtype=torch.uint8)

        def call():
            CUB.call("merge_float32", workspace, len(workspace), *arguments)
            return gather(index)

        assert all(map(torch.equal, call(), values)) and torch.equal(merged, keys)
        return harness.gpu_time(call)

    ours = functools.partial(ks.merge_by_key, a, a_values, b, b_values)
    (keys, values), (expected_keys, expected_values) = ours(), sort_and_gather()
    assert torch.equal(keys, expected_keys) and all(map(torch.equal, values, expected_values))
    result = Result({OURS: harness.gpu_time(ours)}).beside("CUB + torch gather", cub_and_gather_time)
    result.beside("torch cat + sort + gather", harness.gpu_time, sort_and_gather)
    return result.beside(LIMIT, harness.copy_time, 2 * sum(array.nbytes for array in (keys, *values)))


def against_numpy(n):
    a, b = np.sort(np.random.default_rng(0).standard_normal((2, n), np.float32))

    def sort_and_take():
        both = np.concatenate([a, b])
        index = both.argsort(kind="stable")
        return both.take(index), index

    assert all(map(np.array_equal, ks.merge(a, b), sort_and_take()))
    result = Result({OURS: harness.wall_time(lambda: ks.merge(a, b))}, "wall")
    return result.beside("NumPy argsort + take", harness.wall_time, sort_and_take)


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
    yield from harness.cpu_cases("merge 2 × 4M float32, int64 index", lambda: against_numpy(4_000_000))
