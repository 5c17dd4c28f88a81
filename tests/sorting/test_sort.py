"""The shared GPU sorts, against NumPy's stable one."""

import numpy as np
import pytest

from keysift import backends
from keysift.core.dtypes import UNSIGNED
from keysift.core.operation import Operation, Spec
from keysift.cuda.plan import Plan
from keysift.cuda.radix_sort import plan_radix_sort
from keysift.cuda.sort import SortColumns, plan_sort
from tests.backends import assert_same_bits, random_values

WIDTHS = [(4, 4), (4, 8), (8, 4), (8, 8)]


def plan_probe(plan, in_place, keys, payloads, lengths, sorted_keys, sorted_payloads):
    """Starts the outputs as copies of the inputs, so that what the sort leaves alone is known."""
    plan.copy(sorted_keys, keys, keys.nbytes)
    plan.copy(sorted_payloads, payloads, payloads.nbytes)
    target, (rows, length) = SortColumns(sorted_keys, sorted_payloads), keys.shape
    source = target if in_place else SortColumns(keys, None)
    widths = {"key_bytes": keys.dtype.size, "payload_bytes": payloads.dtype.size}
    plan_sort(plan, source, target, rows=rows, length=length, live_lengths=lengths, **widths)


SORT = Operation("sort", lambda _, keys, payloads, lengths: [keys, payloads], cpu="", cuda=f"{__name__}:plan_probe")


def check_sort(backend, keys, payloads, lengths=None, in_place=True):
    inputs = [None if array is None else backend.array(array) for array in (keys, payloads, lengths)]
    results = backends.backend_of(inputs[0], "keys").run(SORT, inputs, in_place)
    keys, payloads = keys.copy(), payloads.copy()
    for row in range(len(keys)):
        order = np.argsort(keys[row, : None if lengths is None else max(0, lengths[row])], kind="stable")
        keys[row, : len(order)] = keys[row, order]
        payloads[row, : len(order)] = payloads[row, order] if in_place else order
    assert_same_bits(backend.numpy(results[0]), keys)
    assert_same_bits(backend.numpy(results[1]), payloads)


@pytest.mark.parametrize(("key_bytes", "payload_bytes"), WIDTHS)
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (5, 1), (4, 77), (2, 1792), (2, 2817), (1, 15000)], ids=str)
def test_rows_are_sorted_stably(gpu_backend, rng, shape, key_bytes, payload_bytes):
    payloads = random_values(rng, shape, f"u{payload_bytes}")
    check_sort(gpu_backend, random_values(rng, shape, f"u{key_bytes}"), payloads)
    check_sort(gpu_backend, random_values(rng, shape, f"u{key_bytes}", distinct=9), payloads, in_place=False)


@pytest.mark.parametrize("in_place", [True, False])
def test_only_the_live_pairs_are_sorted(gpu_backend, rng, in_place):
    lengths = np.array([-1, 0, 1, 2816, 2817, 5632, 5633, 11265, 12000, 2**40])
    keys, payloads = (random_values(rng, (len(lengths), 12000), "u4", distinct=500) for _ in range(2))
    check_sort(gpu_backend, keys, payloads, lengths, in_place)


@pytest.mark.parametrize("shape", [(1, 8_000_000), (70_000, 9)], ids=str)
def test_more_tiles_or_rows_than_blocks(gpu_backend, rng, shape):
    if gpu_backend.emulated:
        pytest.skip("too large to emulate")
    keys = rng.integers(0, 1000, shape, np.uint16).astype(np.uint64) << np.uint64(54)
    check_sort(gpu_backend, keys, np.zeros(shape, np.uint32), in_place=False)


def plan_radix_probe(plan, limit, keys, payloads, *outputs):
    results = plan_radix_sort(plan, keys, payloads, limit=limit, position_bytes=4)
    for output, result in zip(outputs, results, strict=True):
        plan.copy(output, result, output.nbytes)


RADIX_SORT = Operation("radix_sort", lambda _, keys, __: [keys] * 3, cpu="", cuda=f"{__name__}:plan_radix_probe")


@pytest.mark.parametrize("limit", [0, 255, 256, 70_000])
def test_radix_sort_is_stable_and_clamps_keys(gpu_backend, rng, limit):
    keys, payloads = rng.integers(0, limit + 9, 9000, np.uint32), random_values(rng, 9000, "u4")
    inputs = [gpu_backend.array(keys), gpu_backend.array(payloads)]
    results = backends.backend_of(inputs[0], "keys").run(RADIX_SORT, inputs, limit)
    keys = np.minimum(keys, limit)
    order = np.argsort(keys, kind="stable").astype(np.uint32)
    for result, expected in zip(results, (keys[order], order, payloads[order]), strict=True):
        assert_same_bits(gpu_backend.numpy(result), expected)


def test_kernels_compile(offline_gpu):
    """The tests of the queue and of `vmap` compile the other shared kernels."""
    for widths in (4, 4), (8, 4):
        Plan(offline_gpu, SORT, True, *[Spec((1, 10_000), UNSIGNED[width]) for width in widths], None)
    Plan(offline_gpu, RADIX_SORT, 200, *[Spec((10_000,), UNSIGNED[4])] * 2)
    offline_gpu.assert_compiled_all("cuda", except_for=["grid_sort", "for_each_element", "strided_copy"])
