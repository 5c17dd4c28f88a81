"""The shared GPU sort, against NumPy's stable one."""

import numpy as np
import pytest

from keysift import arrays
from keysift.core.operation import Operation, Plan
from keysift.cuda.sort import plan_sort
from tests.backends import assert_same_bits, random_values

WIDTHS = [(4, 4), (4, 8), (8, 4), (8, 8)]


def plan_probe(gpu, in_place, keys, payloads, lengths):
    """Starts the outputs as copies of the inputs, so that what the sort leaves alone is known."""
    sort = plan_sort(gpu, *keys.shape, keys.dtype.size, payloads.dtype.size)

    def launch(stream, workspace, keys_in, payloads_in, lengths, keys_out, payloads_out):
        gpu.copy(stream, keys_out, keys_in, keys.nbytes)
        gpu.copy(stream, payloads_out, payloads_in, payloads.nbytes)
        source = (keys_out, payloads_out) if in_place else (keys_in, 0)
        sort.launch(stream, workspace, *source, keys_out, payloads_out, lengths)

    return Plan(launch, sort.workspace)


SORT = Operation("sort", lambda _, keys, payloads, lengths: [keys, payloads], cpu="", cuda=f"{__name__}:plan_probe")


def check_sort(backend, keys, payloads, lengths=None, in_place=True):
    inputs = [None if array is None else backend.array(array) for array in (keys, payloads, lengths)]
    results = arrays.place_of(inputs[0], "keys").run(SORT, inputs, in_place)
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


def test_kernels_compile(offline_gpu):
    for widths in (4, 4), (8, 4):
        plan_sort(offline_gpu, 1, 10_000, *widths)
    offline_gpu.assert_compiled_all("sorting")
