"""Batches long enough for many threads, blocks and regions, against pandas."""

import itertools

import numpy as np
import pandas as pd
import pytest

import keysift as ks
from keysift.cpu import pool
from tests.backends import awkward_values, bfloat16, ranks


@pytest.fixture
def n(backend, monkeypatch):
    monkeypatch.setattr(pool, "threads", lambda: 5)
    return {"emulated": 40_000, "cuda": 2_000_000}.get(backend.name, 200_000)


def draw_keys(rng, kind, n):
    if kind == "distinct":
        return rng.permutation(n) << 10
    if kind == "few repeats":
        return rng.integers(0, 20 * n, n)
    if kind == "a few frequent":  # Too few for a sample to notice, but enough to overflow a GPU's bins.
        return np.where(rng.random(n) < 0.01, 0, rng.integers(0, 9 * n, n))
    if kind == "runs":
        return np.sort(rng.zipf(1.5, n) % 3000)
    return rng.zipf(1.2, n) % (1 << 40)


KINDS = ["distinct", "few repeats", "zipf", "runs"]


@pytest.mark.parametrize("kind", [*KINDS, "a few frequent"])
@pytest.mark.parametrize("room", ["growing", "ample", "short"])
def test_ids_equal_factorize(backend, rng, n, kind, room):
    keys = draw_keys(rng, kind, n)
    keys = np.concatenate([keys, keys[::3]])
    expected, distinct = pd.factorize(keys)
    capacity = {"growing": None, "ample": n + n // 4, "short": len(distinct) * 3 // 4}[room]
    expected[expected >= (capacity or 2 * n)] = -1
    ix = ks.Indexer(capacity, grow=capacity is None)
    for part in (slice(0, n // 20), slice(n // 20, n), slice(n, None)):
        backend.assert_same(ix.insert(backend.array(keys[part])), expected[part])
    assert bool(ix.overflowed) == (room == "short")
    ix.freeze()
    backend.assert_same(ix.lookup(backend.array(keys)), expected)
    backend.assert_same(ix.keys(), distinct[:capacity])


@pytest.mark.parametrize("kind", [*KINDS, "a few frequent"])
@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_unique_equals_factorize(backend, rng, n, kind, dtype):
    keys = draw_keys(rng, kind, 3 * n).astype(dtype)
    ids, distinct = pd.factorize(keys)
    index, counts = np.unique(ids, return_index=True, return_counts=True)[1:]
    keys = backend.array(keys)
    for flags in (0, 0, 0), (0, 1, 0), (1, 0, 1):
        asked = dict(zip(("return_index", "return_inverse", "return_counts"), map(bool, flags), strict=True))
        expected = [distinct, *itertools.compress((index, ids, counts), flags)]
        results = ks.unique(keys, **asked) if any(flags) else [ks.unique(keys)]
        for result, wanted in zip(results, expected, strict=True):
            backend.assert_same(result, wanted)


@pytest.mark.parametrize("kind", ["few repeats", "runs"])
@pytest.mark.parametrize("dtype", ["u8", "f4"])
def test_an_indexer_that_starts_with_a_long_batch(backend, rng, n, kind, dtype):
    keys, ix = draw_keys(rng, kind, n).astype(dtype), ks.Indexer()
    expected, distinct = pd.factorize(keys)
    backend.assert_same(ix.insert(backend.array(keys.reshape(-1, 4))), expected.reshape(-1, 4))
    backend.assert_same(ix.keys(), distinct)


def test_wide_keys_equal_factorize(backend, rng, n):
    voxels = rng.integers(-20, 20, (n, 3), dtype=np.int32)
    expected = pd.factorize((voxels + 20) @ [1600, 40, 1])[0]
    backend.assert_same(ks.Indexer(key_shape=(3,)).insert(backend.array(voxels)), expected)
    backend.assert_same(ks.unique(backend.array(voxels), key_shape=(3,), return_inverse=True)[1], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduce", ["last", "first", "sum", "min"])
@pytest.mark.parametrize(("key_dtype", "dtype"), [("i8", "f4"), ("i8", "i8"), ("i4", "f4")])
def test_reductions_equal_groupby(backend, rng, n, kind, reduce, key_dtype, dtype):
    keys = np.concatenate([draw_keys(rng, kind, n), draw_keys(rng, kind, n)]).astype(key_dtype)
    values = rng.integers(-9, 10, 2 * n).astype(dtype)
    m = ks.HashMap()
    for part in (slice(0, n), slice(n, None)):
        m.insert(backend.array(keys[part]), backend.array(values[part]), reduce=reduce)
    expected = pd.Series(values).groupby(keys).agg(reduce)
    assert len(m) == len(expected)
    backend.assert_same(m.get(backend.array(expected.index)), expected.to_numpy())


@pytest.mark.parametrize("kind", ["few repeats", "zipf", "a few frequent"])
@pytest.mark.parametrize(("key_dtype", "shape"), [("i8", ()), ("i4", ()), ("i8", (3,)), ("i8", (40,))])
def test_16_bit_sums_round_once_in_a_call(backend, rng, n, kind, key_dtype, shape):
    n //= 10 if shape else 1
    keys = draw_keys(rng, kind, 2 * n).reshape(2, n).astype(key_dtype)
    values, (ids, distinct) = rng.integers(0, 8, (2, n, *shape)).astype("f4"), pd.factorize(keys.ravel())
    m, expected = ks.HashMap(len(distinct)), np.zeros((len(distinct), *shape), bfloat16)
    for part, addends, rows in zip(keys, values, ids.reshape(2, n), strict=True):
        m.insert(backend.array(part), backend.array(addends, bfloat16), reduce="sum")
        np.add.at(sums := expected.astype("f4"), rows, addends)
        expected = sums.astype(bfloat16)
    backend.assert_same(m.get(backend.array(distinct)), expected)


@pytest.mark.parametrize("kind", ["zipf", "a few frequent"])
@pytest.mark.parametrize(
    ("key_dtype", "dtype", "shape"), [("i8", "i1", ()), ("i4", "u2", ()), ("i8", "u1", (7,)), ("i8", "i2", (3,))]
)
def test_sums_of_narrow_integers_wrap_and_spare_their_neighbours(backend, rng, n, kind, key_dtype, dtype, shape):
    n //= 10 if shape else 1
    keys = draw_keys(rng, kind, n).astype(key_dtype)
    values, (ids, distinct) = rng.choice([-1, -1, 1, 127, 128, 32_768], (n, *shape)).astype(dtype), pd.factorize(keys)
    m, expected = ks.HashMap(len(distinct)), np.zeros((len(distinct), *shape), dtype)
    for _ in range(2):
        m.insert(backend.array(keys), backend.array(values), reduce="sum")
        np.add.at(expected, ids, values)
        backend.assert_same(m.get(backend.array(distinct)), expected)


@pytest.mark.parametrize(("reduce", "dtype", "width"), [("min", "f4", 300), ("max", "f2", 3), ("max", "i1", 33)])
@pytest.mark.parametrize("twins", [False, True])
def test_the_earliest_best_element_of_vectors_wins(backend, rng, n, reduce, dtype, width, twins):
    n, choices = n // (10 + width), awkward_values(np.dtype(dtype))
    choices = choices if twins else choices[np.unique(ranks(choices), return_index=True)[1]]
    if reduce == "min":
        choices = choices[~(choices < 0)]  # So that the zeros win.
    ids, drawn = pd.factorize(draw_keys(rng, "zipf", n))[0], rng.integers(0, len(choices), (n, width))
    m = ks.HashMap()
    for part in (slice(0, n // 3), slice(n // 3, None)):
        m.insert(backend.array(ids[part]), backend.array(choices[drawn[part]]), reduce=reduce)
    best = getattr(pd.DataFrame(ranks(choices)[drawn]).groupby(ids), f"idx{reduce}")().to_numpy()
    backend.assert_same(m.items()[1], choices[np.take_along_axis(drawn, best, 0)])


@pytest.mark.parametrize(
    ("reduce", "key_dtype", "dtype"),
    [("last", "i8", "f4"), ("sum", "i8", "f4"), ("first", "i8", "i8"), ("sum", "i4", "u1"), ("last", "i4", "f4")],
)
@pytest.mark.parametrize("fixed", [False, True])
def test_a_batch_as_long_as_the_map_with_a_few_frequent_keys(backend, rng, n, reduce, key_dtype, dtype, fixed):
    """Too few for a sample to notice, but enough to overflow the bins that a GPU sorts them into."""
    keys = rng.integers(0, 2 * n, 2 * n, key_dtype)
    values, mask = rng.integers(0, 9, 2 * n), rng.random(2 * n) < 0.95
    keys[rng.random(2 * n) < 0.01], given = 5, values.astype(dtype)
    capacity = n + n // 5
    m = ks.HashMap(capacity, grow=not fixed)
    for part in (slice(0, n), slice(n, None)):
        m.insert(
            *(backend.array(array[part]) for array in (keys, given)), mask=backend.array(mask[part]), reduce=reduce
        )
    expected = pd.Series(values[mask]).groupby(keys[mask], sort=False).agg(reduce)
    expected = expected.iloc[: capacity if fixed else None].sort_index()
    assert len(m) == len(expected) and bool(m.overflowed) == fixed
    backend.assert_same(m.items()[0], expected.index.to_numpy())
    backend.assert_same(m.get(backend.array(expected.index)), expected.to_numpy().astype(dtype))
    m.erase(backend.array(keys[n:]))
    left = expected.index.difference(keys[n:]).to_numpy()
    backend.assert_same(m.items()[1], expected[left].to_numpy().astype(dtype))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("distinct", [slice(0), slice(20_000), slice(100_000, 120_000), slice(None)])
def test_a_first_write_whose_repeats_lie_anywhere(rng, monkeypatch, distinct, threads):
    monkeypatch.setattr(pool, "threads", lambda: threads)
    keys = rng.integers(0, 50, 200_000)
    keys[distinct] = rng.integers(0, 2**62, len(keys[distinct]))
    ix, (ids, order) = ks.Indexer(), pd.factorize(keys)
    for _ in range(2):
        np.testing.assert_array_equal(ix.insert(keys), ids)
    np.testing.assert_array_equal(ix.keys(), order)
    assert ix.capacity < 1.5 * len(order) + 100


@pytest.mark.parametrize("held", [0, 300])
@pytest.mark.parametrize("distinct", [999, 1000, 1001, 9000])
@pytest.mark.parametrize("dtype", ["i8", "i4", "i2"])
def test_a_batch_far_longer_than_a_fixed_table(backend, rng, n, dtype, distinct, held):
    among, values = rng.permutation(30_000)[:distinct].astype(dtype), rng.integers(0, 2**40, n // 2)
    keys = among[rng.permutation(np.resize(np.arange(distinct), n // 2))]
    keys[:held] = among[:held]
    ids, order = pd.factorize(keys)
    ix, m = ks.Indexer(1000, grow=False), ks.HashMap(1000, grow=False)
    for part in slice(held), slice(held, None):
        backend.assert_same(ix.insert(backend.array(keys[part])), np.where(ids < 1000, ids, -1)[part])
        m.insert(backend.array(keys[part]), backend.array(values[part]), reduce="first")
    assert bool(ix.overflowed) == bool(m.overflowed) == (distinct > 1000) and len(m) == min(distinct, 1000)
    backend.assert_same(m.get(backend.array(order[:1000])), values[np.unique(ids, return_index=True)[1][:1000]])


@pytest.mark.parametrize("capacity", [255, 256])
def test_a_fixed_table_and_all_keys_of_their_dtype(backend, capacity):
    ix, ids = ks.Indexer(capacity, grow=False), np.arange(300) % 256
    backend.assert_same(ix.insert(backend.array(ids.astype("u1"))), np.where(ids < capacity, ids, -1))
    assert bool(ix.overflowed) == (capacity < 256)


def test_padded_records(gpu_backend, rng, monkeypatch):
    monkeypatch.setattr("keysift.hashing.tuning.PADDED_REGIONS", 0)
    n = 70_001 if gpu_backend.emulated else 4_000_001  # Plans are cached by shape.
    keys, values = rng.integers(0, 20 * n, n), rng.integers(0, 9, n, "i4")
    gpu_backend.assert_same(ks.Indexer(n).insert(gpu_backend.array(keys)), pd.factorize(keys)[0])
    for dtype, reduce in ("i8", "sum"), ("i4", "first"):
        m = ks.HashMap(n)
        m.insert(gpu_backend.array(keys.astype(dtype)), gpu_backend.array(values), reduce=reduce)
        expected = pd.Series(values).groupby(keys).agg(reduce)
        gpu_backend.assert_same(m.items()[1], expected.to_numpy().astype("i4"))


def test_a_map_built_in_one_batch(backend, rng, n):
    keys, values = rng.permutation(n // 2) << 8, rng.random(n // 2, np.float32)
    m = ks.HashMap(n // 2)
    m.insert(backend.array(keys), backend.array(values))
    for _ in range(2):
        backend.assert_same(m.get(backend.array(keys)), values)
        assert len(m) == n // 2 and not m.contains(backend.array(keys + 1)).any()
        m.freeze()


@pytest.mark.parametrize("value_shape", [(), (2, 3)])
def test_erasing_half_of_a_full_map(backend, rng, n, value_shape):
    keys, values = rng.permutation(n), rng.random((n, *value_shape), np.float32)
    m = ks.HashMap(n, grow=False)
    m.insert(backend.array(keys), backend.array(values))
    gone = rng.integers(0, n, n)
    m.erase(backend.array(gone))
    kept = ~np.isin(keys, gone)
    values[~kept] = np.nan
    assert len(m) == kept.sum()
    backend.assert_same(m.get(backend.array(keys)), values)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ordered_sums_add_in_batch_order(backend, rng, monkeypatch, dtype):
    keys, values = rng.zipf(1.3, 6000) % 500, np.exp(rng.normal(0, 8, 6000)).astype(dtype)
    m, expected = ks.HashMap(), np.zeros(500, dtype)
    m.insert(backend.array(keys[:1]), backend.array(expected[:1]))
    monkeypatch.setattr(type(m._backend), "is_deterministic", lambda place: True)
    m.insert(backend.array(keys), backend.array(values), reduce="sum")
    for key, value in zip(keys, values, strict=True):
        expected[key] += value
    backend.assert_same(m.get(backend.array(np.arange(500)), 0), expected)


def require_gpu_memory(backend, gigabytes):
    if not backend.on_gpu:
        pytest.skip("needs a GPU")
    backend.torch.cuda.empty_cache()
    if backend.torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GB free on the GPU")


def test_a_batch_past_two_billion_keys(torch_backend):
    require_gpu_memory(torch_backend, 40)
    keys = torch_backend.torch.zeros(2**31 + 5, dtype=torch_backend.torch.int8, device="cuda")
    keys[2**31 :] = torch_backend.array([9, 7, 9, 0, 8], "i1")
    ids = ks.Indexer().insert(keys)
    assert ids[-6:].tolist() == [0, 1, 2, 1, 0, 3]
    del ids
    m = ks.HashMap()
    assert m.insert(keys, keys, return_won=True)[-6:].tolist() == [False, False, True, True, True, True]
    assert m.get(keys)[-6:].tolist() == [0, 9, 7, 9, 0, 8]


def test_a_map_past_two_billion_entries(torch_backend):
    require_gpu_memory(torch_backend, 72)
    torch, size, step = torch_backend.torch, 2**31 + 2**26, 2**26
    m = ks.HashMap(size, grow=False)
    for start in range(0, size, step):
        keys = torch.arange(start, start + step, device="cuda")
        m.insert(keys, keys.int())
    m.erase(keys[::2].contiguous())
    assert len(m) == size - step // 2 and not m.overflowed
    assert torch.equal(m.get(keys), torch.where(keys % 2 == 1, keys.int(), -1))
