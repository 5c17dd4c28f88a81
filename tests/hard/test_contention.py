"""Calls in which many threads meet on few words give the same bits 1,000 times."""

import numpy as np
import pytest

import keysift as ks

pytestmark = pytest.mark.hard
N = 100_000


def assert_repeatable(torch, run):
    expected, differences = run(), torch.zeros((), dtype=torch.int64)
    for _ in range(1000):
        for result, first in zip(run(), expected, strict=True):
            differences += (result != first).sum()
    assert differences == 0


def hot_keys(torch):
    return (torch.rand(N) ** -4).clamp(max=1e12).long()


@pytest.mark.parametrize("capacity", [N, 3000], ids=["ample", "overflowing"])
def test_hash_map(torch, capacity):
    keys, values = hot_keys(torch), torch.randint(50, (N,), dtype=torch.int32)

    def run():
        table = ks.HashMap(capacity, grow=False)  # Each new table hashes with a new seed.
        table.insert(keys, values)
        last = table.get(keys)
        table.erase(keys[::97])
        won = table.insert(keys + 1, values, reduce="min", return_won=True)
        table.insert(keys, values, reduce="sum")
        return last, won, table.get(keys), table.size

    assert_repeatable(torch, run)


@pytest.mark.parametrize("capacity", [N, 3000], ids=["ample", "overflowing"])
def test_indexer(torch, capacity):
    keys = hot_keys(torch)
    assert_repeatable(torch, lambda: ks.Indexer(capacity, grow=False).insert(keys, return_new=True))


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_evicting_indexer(torch, evict):
    batches = [keys + 40 * step for step, keys in enumerate(hot_keys(torch).chunk(4))]

    def run():
        cache = ks.Indexer(4000, evict=evict)
        ids = torch.cat([cache.insert(keys) for keys in batches])
        return ids, *cache.usage(ids)

    assert_repeatable(torch, run)


@pytest.mark.parametrize("size", [8, 200])
def test_batched_containers(size):
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("no GPU")
    keys = np.random.default_rng(0).zipf(1.3, (size, 8 * N // size)).astype(np.int32)

    @jax.jit
    @jax.vmap
    def run(keys):
        ids = ks.jax.Indexer(3000, key_dtype="int32").insert(keys)[1]
        cached = ks.jax.Indexer(300, key_dtype="int32", evict="lru").insert(keys // 2)[0].insert(keys)[1]
        table = ks.jax.HashMap(3000, key_dtype="int32", value_dtype="int32").insert(keys // 3, ids).erase(keys[::97])
        queue = ks.jax.PriorityQueue(9000, key_dtype="int32", value_like=np.int32(0)).push(keys % 5, ids)
        return jax.numpy.concatenate([ids, cached, table.get(keys // 3), queue.pop(2000)[1].values])

    keys = jax.device_put(keys)
    expected = run(keys)
    assert sum((run(keys) != expected).sum() for _ in range(1000)) == 0


def test_unique(torch):
    keys = hot_keys(torch)
    assert_repeatable(torch, lambda: ks.unique(keys, return_index=True, return_inverse=True, return_counts=True))


@pytest.mark.parametrize("capacity", [N, 9000], ids=["ample", "overflowing"])
def test_queue(torch, capacity):
    keys, values = torch.randint(5, (N,)).float(), torch.arange(N)
    queue = ks.PriorityQueue(capacity, grow=False)

    def run():
        queue.clear()
        popped = []
        for batch in zip(keys.chunk(4), values.chunk(4), strict=True):
            queue.push(*batch)
            popped.append(queue.pop(5000).values)
        return torch.cat(popped), queue.pop(N).values

    assert_repeatable(torch, run)
