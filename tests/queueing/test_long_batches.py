"""Pushes that are sorted whole, and pops that are merged by Merge Path."""

import numpy as np
import pytest

import keysift as ks
from tests.backends import random_values
from tests.queueing.model import Checked
from tests.queueing.test_histories import PATTERNS


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("capacity", [None, 5, 1500])
def test_long_pushes_reach_every_level(backend, rng, set_chunk, pattern, capacity):
    set_chunk(2)
    keys = PATTERNS[pattern](rng, 4000).astype(np.int64)
    Checked(backend, keys, capacity, grow=not capacity).run_at_random(rng, 150)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
def test_beam_selects_among_any_bits(backend, rng, set_chunk, dtype):
    """The batches are longer than the longest sort, too."""
    set_chunk(1)
    checked = Checked(backend, random_values(rng, 15_000, dtype), 40, grow=False, largest=True)
    for popped in 0, 30, 41:
        checked.push(5000, rng.random(5000) < 0.9)
        checked.pop(popped)


def test_full_beam_notices_what_it_turns_away(backend, set_chunk):
    set_chunk(2)
    checked = Checked(backend, np.zeros(300, np.uint8), 100, grow=False)
    for mask in None, np.zeros(100, bool), None:
        checked.push(100, mask)
        checked.peek(100)


@pytest.mark.parametrize("place", [0, 127, 128, 255, 256, 640, 699])
def test_full_beam_finds_one_good_key_among_worse_ones(backend, place):
    keys = np.full(710, 9, np.int32)
    keys[:10], keys[10 + place] = 5, 1
    checked = Checked(backend, keys, 10, grow=False)
    checked.push(10)
    checked.push(700, np.arange(700) >= min(place, 300))
    checked.pop(10)


@pytest.mark.parametrize(
    "leaves",
    [(("u1", 3), ("i2", 1)), (("f8", 1), ("i4", 0)), (("f4", 20), ("u1", 1)), (("i8", 9), ("u1", 701))],
    ids=str,
)
@pytest.mark.parametrize("capacity", [300, 1000])
def test_records_of_any_form_come_back(backend, rng, set_chunk, leaves, capacity):
    set_chunk(4)
    keys = rng.integers(0, 99, 600).astype(np.int16)
    values = [random_values(rng, (600, width), dtype) for dtype, width in leaves]
    queue = ks.PriorityQueue(capacity, grow=False)
    for part in slice(0, 401), slice(401, 600):
        queue.push(backend.array(keys)[part], [backend.array(leaf)[part] for leaf in values])
    best = keys.argsort(kind="stable")[:capacity]
    for leaf, source in zip(queue.pop(len(best) + 2).values, values, strict=True):
        backend.assert_same(leaf, np.pad(source[best], ((0, 2), (0, 0))))


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_blocks_sort_many_tiles(gpu_backend, rng, dtype):
    n = 60_000 if gpu_backend.emulated else 5_000_000
    keys = random_values(rng, n, dtype, distinct=n // 2)
    keys[keys != keys] = 1
    queue = ks.PriorityQueue()
    for part in np.split(np.arange(n, dtype=np.int32), [n // 2 + 1]):
        queue.push(gpu_backend.array(keys[part]), gpu_backend.array(part))
    gpu_backend.assert_same(queue.pop(n).values, keys.argsort(kind="stable").astype(np.int32))
