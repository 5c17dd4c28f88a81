"""Random histories of pushes and pops, against heapq."""

import numpy as np
import pytest

import keysift as ks
from tests.backends import NUMBERS, random_values
from tests.queueing.model import Checked

PATTERNS = {
    "rising": lambda rng, n: np.arange(n) // 3,
    "falling": lambda rng, n: -(np.arange(n) // 3),
    "equal": lambda rng, n: np.zeros(n),
    "random": lambda rng, n: rng.integers(-n, n, n),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("grow", [True, False], ids=["growing", "fixed"])
def test_long_history(backend, rng, pattern, grow):
    n, batch, capacity = (30_000, 7000, 9000) if backend.emulated else (200_000, 17_000, 50_000)
    checked = Checked(backend, PATTERNS[pattern](rng, n).astype(np.float32), None if grow else capacity, grow=grow)
    checked.run_at_random(rng, batch)
    assert checked.overflowed != grow


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("grow", [True, False], ids=["growing", "fixed"])
def test_history_across_levels(backend, rng, set_chunk, pattern, grow):
    set_chunk(8)
    is_slow = backend.emulated or backend.library == "jax"  # JAX compiles each new length.
    n, capacity = (2400, 260) if is_slow else (20_000, 2100)
    checked = Checked(backend, PATTERNS[pattern](rng, n).astype(np.int64), None if grow else capacity, grow=grow)
    checked.run_at_random(rng, 20)
    assert checked.overflowed != grow


@pytest.mark.parametrize("grow", [True, False], ids=["growing", "fixed"])
def test_most_levels(backend, rng, set_chunk, grow):
    set_chunk(1)
    keys = rng.integers(0, 50, 400 if backend.emulated else 160_000).astype(np.float32)
    Checked(backend, keys, 2**17, grow=grow).run_at_random(rng, len(keys) // 200 + 20)


@pytest.mark.parametrize("grow", [True, False], ids=["growing", "fixed"])
def test_large_merges(backend, rng, grow):
    n = 130_000 if backend.emulated else 600_000
    checked = Checked(backend, rng.integers(0, n // 4, n), n * 7 // 8, grow=grow)
    checked.push(n // 2)
    checked.pop(n // 16, limit_at=0)
    checked.push(n)
    checked.pop(n // 8)


@pytest.mark.parametrize("largest", [False, True], ids=["smallest", "largest"])
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_key_dtype_keeps_its_order_and_bits(backend, rng, dtype, largest):
    keys = random_values(rng, 1500, dtype, distinct=300)
    Checked(backend, keys, 700, grow=False, largest=largest).run_at_random(rng, 200)


@pytest.mark.parametrize("dtype", [dtype for dtype in NUMBERS if dtype.itemsize <= 4], ids=str)
def test_pairs_are_ordered_by_the_first_and_then_the_second(backend, rng, set_chunk, dtype):
    set_chunk(8)
    keys = random_values(rng, (1500, 2), dtype, distinct=40)
    Checked(backend, keys, 700, grow=False, largest=dtype.kind != "u" and dtype.itemsize != 4).run_at_random(rng, 100)


@pytest.mark.parametrize("capacity", [0, 1, 2, 33])
def test_narrow_beam(backend, rng, capacity):
    Checked(backend, rng.integers(0, 20, 400).astype(np.float32), capacity, grow=False).run_at_random(rng, 12)


@pytest.mark.smoke
def test_batch_far_longer_than_the_beam(backend, rng):
    checked = Checked(backend, rng.integers(0, 5000, 40_000).astype(np.float32), 100, grow=False)
    checked.push(40_000, rng.random(40_000) < 0.9)
    checked.pop(101)


def test_tens_of_millions_of_entries(gpu_backend, rng):
    """Each block of a large GPU then merges more tiles than it locates at once."""
    if gpu_backend.emulated:
        pytest.skip("too large to emulate")
    n = 30_000_000
    keys = rng.integers(0, 2**16, n, np.uint16)
    queue = ks.PriorityQueue(n - 100_000, grow=False)
    queue.push(gpu_backend.array(keys, "i4"), gpu_backend.array(np.arange(n)))
    gpu_backend.assert_same(queue.pop(n - 100_000).values, keys.argsort(kind="stable")[:-100_000])
