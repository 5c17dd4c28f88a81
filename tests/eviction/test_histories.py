"""Long random histories against the model, and large ones on a GPU against the CPU."""

import copy

import numpy as np
import pytest

import keysift as ks
from keysift.hashing import geometry, table
from tests.backends import bfloat16, random_values
from tests.eviction.model import Model
from tests.hashing.oracle import names_of, stored_keys

POLICIES = pytest.mark.parametrize("evict", ["lru", "lfu"])


class Pair:
    """An indexer and its model, which get the same calls."""

    def __init__(self, backend, capacity, evict, min_idle=1, dtype="i8", key_shape=()):
        if backend.name in ("torch", "jax_cpu"):
            pytest.skip("the CPU's kernels are the same in every library")
        self.backend, self.dtype, self.key_shape = backend, np.dtype(dtype), key_shape
        self.indexer = ks.Indexer(capacity, key_shape=key_shape, evict=evict, min_idle=min_idle)
        self.model = Model(capacity, evict, min_idle)

    def as_keys(self, names):
        zero = ((0, 0),) * int(np.prod(self.key_shape))
        return stored_keys([name or zero for name in names], self.dtype, self.key_shape)

    def insert(self, keys, mask=None, now=None):
        backend = self.backend
        ids, new, evicted = self.indexer.insert(
            backend.array(keys), mask=mask, now=now, return_new=True, return_evicted=True
        )
        expected_ids, expected_new, old = self.model.insert(names_of(keys, self.key_shape), mask, now)
        backend.assert_same(ids, expected_ids)
        backend.assert_same(new, expected_new)
        backend.assert_same(evicted.valid, [name is not None for name in old])
        backend.assert_same(evicted.keys, self.as_keys(old))

    def check(self, queries):
        backend, indexer, model = self.backend, self.indexer, self.model
        backend.assert_same(indexer.keys(), self.as_keys(model.keys))
        backend.assert_same(indexer.lookup(queries), model.lookup(names_of(queries, self.key_shape)))
        usage, zeros = indexer.usage(np.arange(-1, model.capacity + 1)), [0] * (model.capacity + 1 - len(model.keys))
        backend.assert_same(usage.last_used, [0, *model.last_used, *zeros])
        backend.assert_same(usage.uses, [0, *model.uses, *zeros])
        assert (int(indexer.clock), bool(indexer.overflowed)) == (model.clock, model.overflowed)


def run_history(pair, rng, universe, lengths, steps):
    """Draws keys from a window that drifts, now evenly and now with a few frequent ones."""
    for step in range(steps):
        length, width = rng.choice(lengths), rng.choice([0.1, 0.4, 1]) * len(universe)
        places = width * rng.random(length) ** rng.choice([1, 4]) + step * len(universe) / 50
        mask = rng.random(length) < 0.7 if rng.random() < 0.2 else None
        now = pair.model.clock + int(rng.choice([-1, 0, 0, 2, 2**33])) if rng.random() < 0.3 else None
        pair.insert(universe[places.astype(int) % len(universe)], mask, now)
        if rng.random() < 0.03:
            pair.indexer.halve_uses(), pair.model.halve_uses()
        if step == steps // 2:
            pair.indexer = copy.deepcopy(pair.indexer)
        if step % 25 == 24 or step == steps - 1:
            pair.check(universe)


@POLICIES
@pytest.mark.parametrize(("capacity", "min_idle"), [(0, 1), (1, 1), (7, 3), (700, 1), (700, 12), (9000, 2)])
def test_random_histories(backend, rng, evict, capacity, min_idle):
    lengths = [0, 3 * capacity + 2, *[capacity // 40 + 1, capacity // 8 + 2] * 8]
    universe = random_values(rng, (4 * capacity + 5,), np.int64)
    run_history(Pair(backend, capacity, evict, min_idle), rng, universe, lengths, 120 if 1 < capacity < 1000 else 25)


@pytest.mark.parametrize(
    ("evict", "dtype", "key_shape"), [("lru", "f4", (3,)), ("lfu", bfloat16, ()), ("lru", "u1", (2,))]
)
def test_other_keys(backend, rng, evict, dtype, key_shape):
    universe = random_values(rng, (500, *key_shape), dtype, distinct=12 if key_shape else 400)
    run_history(Pair(backend, 90, evict, 1, dtype, key_shape), rng, universe, [20, 20, 20, 300], 25)


@pytest.mark.parametrize("evict", ["lru", pytest.param("lfu", marks=pytest.mark.smoke)])
def test_a_steady_stream_with_short_batches(backend, rng, evict):
    """The queue of victims lasts for many calls here, and under LFU most victims are recent keys."""
    pair, fresh = Pair(backend, 600, evict), 600
    pair.insert(np.arange(600))
    for _ in range(40 if backend.emulated or backend.library == "jax" else 200):
        known = [pair.model.keys[id][0][1] for id in rng.integers(0, 600, 20)]
        new = fresh + rng.integers(0, rng.integers(1, 9), 10)
        pair.insert(rng.permutation([*known, *new]))
        fresh += 9
    pair.check(np.arange(fresh))


def test_keys_that_collide(backend, rng, monkeypatch):
    """One long cluster wraps around the end of its region, and other keys have the spare slots."""
    monkeypatch.setattr(table, "draw_seed", lambda: 0)
    monkeypatch.setattr(table, "_SEED_OF_PROCESS", 0)
    tags = np.array([*(n << 13 | 1000 + n % 20 for n in range(1, 400)), *(n << 60 for n in range(16))], np.uint64)
    for _ in range(2):
        tags = (tags ^ tags >> 32) * np.uint64(geometry.INVERSE_MULTIPLIER)
    universe, pair = rng.permutation(tags ^ tags >> 32).view(np.int64), Pair(backend, 8192, "lru")
    pair.insert(np.arange(8000), now=0)
    for step in range(1, 12):
        pair.insert(np.concatenate([np.arange(8000), rng.choice(universe, 100)]), now=step)
    pair.check(universe)


@POLICIES
@pytest.mark.parametrize("min_idle", [1, 5])
def test_large_histories_are_those_of_the_cpu(gpu_backend, on_cpu, rng, evict, min_idle):
    capacity = 20_000 if gpu_backend.emulated else 1_500_000
    ours, theirs = (ks.Indexer(capacity, evict=evict, min_idle=min_idle) for _ in range(2))
    for step, share in enumerate([0.7, 0.7, *[0.01, 0.05, 0.05, 0.2] * 6, 3, 0.05]):
        keys = (3 * capacity * rng.random(int(share * capacity)) ** (1 + step % 3 * 3)).astype(np.int64) + step**3
        gpu_backend.assert_same(ours.insert(gpu_backend.array(keys)), on_cpu(theirs.insert, keys))
    ids = np.arange(capacity)
    gpu_backend.assert_same(ours.lookup(theirs.keys()), ids)
    for column, expected in zip(ours.usage(ids), theirs.usage(ids), strict=True):
        gpu_backend.assert_same(column, expected)
