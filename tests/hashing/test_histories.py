"""Random histories of every operation, against a dict."""

import copy

import numpy as np
import pytest

import keysift as ks
from tests.backends import FLOATS, NUMBERS, awkward_values, bfloat16, random_values
from tests.hashing.oracle import DictIndexer, DictMap, draw_values

REDUCTIONS = ["last", "first", "sum", "min", "max"]
LAYOUTS = {
    "packed": ("i8", (), "f4", ()),
    "compact": ("i4", (), "f4", ()),
    "compact halves": ("f2", (2,), "f2", ()),
    "word": ("i8", (), "i8", ()),
    "short keys in one word": ("f2", (3,), "i1", ()),
    "vectors": ("i8", (), "f4", (2, 3)),
    "wide keys": ("i4", (3,), "i2", ()),
}
CAPACITIES = [None, 37, 700]


def key_pool(rng, size, dtype, key_shape):
    """Wide keys are made of few elements, so that many differ in just one."""
    return random_values(rng, (size, *key_shape), dtype, distinct=12 if key_shape else None)


def draw_batch(rng, pool):
    length = rng.choice([1, 5, 70, 600, 1300])
    keys = pool[rng.integers(0, rng.choice([3, 60, len(pool)]), length)]
    return keys, rng.random(length) < 0.7 if rng.random() < 0.4 else None


def on(backend, array):
    return None if array is None else backend.array(array)


def insert_and_compare(backend, rng, m, model, keys, reduce, mask=None):
    values = draw_values(rng, (len(keys), *model.value_shape), model.value_dtype, reduce)
    has_winner = reduce in ("last", "first") or (reduce != "sum" and not model.value_shape)
    return_won = has_winner and rng.random() < 0.5
    won = m.insert(on(backend, keys), on(backend, values), reduce=reduce, mask=on(backend, mask), return_won=return_won)
    expected = model.insert(keys, values, reduce, mask)
    if return_won:
        backend.assert_same(won, expected)


def assert_same_map(backend, m, model, queries):
    for result, expected in zip(m.find(on(backend, queries)), model.find(queries), strict=True):
        backend.assert_same(result, expected)
    assert (len(m), bool(m.overflowed)) == (len(model.entries), model.overflowed)


def assert_same_items(backend, m, model):
    for result, expected in zip(m.items(), model.items(), strict=True):
        backend.assert_same(result, expected)


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hash_map(backend, rng, layout, capacity):
    key_dtype, key_shape, value_dtype, value_shape = LAYOUTS[layout]
    pool = key_pool(rng, 1500, key_dtype, key_shape)
    m = ks.HashMap(capacity, key_shape=key_shape, grow=capacity is None)
    model = DictMap(key_dtype, value_dtype, key_shape, value_shape, capacity)
    # Sums of awkward floats depend on their order, so a map of floats has its sums first.
    exact_sums = ["sum"] * 4 + ["erase", "sum"]
    steps = [*REDUCTIONS, "erase", "erase", "freeze", "reserve"] * 4 + ["clear", "copy"]
    if model.value_dtype in FLOATS:
        steps = [step for step in steps if step != "sum"]
    for step in exact_sums + rng.permutation(steps).tolist():
        keys, mask = draw_batch(rng, pool)
        if step == "erase":
            m.erase(on(backend, keys), mask=on(backend, mask))
            model.erase(keys, mask)
        elif step == "freeze":
            m.freeze()
            assert_same_map(backend, m, model, pool)
            assert_same_items(backend, m, model)
            m.unfreeze()
        elif step == "reserve":
            m.reserve(m.capacity + 3)
            model.capacity = capacity and model.capacity + 3
        elif step == "clear":
            m.clear()
            model.clear()
        elif step == "copy":
            m = copy.deepcopy(m)
        else:
            insert_and_compare(backend, rng, m, model, keys, step, mask)
        assert_same_map(backend, m, model, pool)
        assert len(m) <= m.capacity
    assert_same_items(backend, m, model)


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize(("dtype", "key_shape"), [("i8", ()), ("i4", (3,)), ("f4", (2, 2))])
def test_indexer(backend, rng, dtype, key_shape, capacity):
    pool = key_pool(rng, 2500, dtype, key_shape)
    ix, model = (
        ks.Indexer(capacity, key_shape=key_shape, grow=capacity is None),
        DictIndexer(dtype, key_shape, capacity),
    )
    for step in ["insert", *rng.permutation(["insert"] * 24 + ["freeze", "clear", "copy"] * 2)]:
        if step == "insert":
            keys, mask = draw_batch(rng, pool)
            return_new = rng.random() < 0.5
            result = ix.insert(on(backend, keys), mask=on(backend, mask), return_new=return_new)
            for actual, expected in zip(result if return_new else [result], model.insert(keys, mask), strict=False):
                backend.assert_same(actual, expected)
        elif step == "freeze":
            ix.freeze()
        elif step == "clear":
            ix.clear()
            model.clear()
        else:
            ix = copy.deepcopy(ix)
        backend.assert_same(ix.lookup(on(backend, pool)), model.lookup(pool))
        backend.assert_same(ix.keys(), model.keys())
        assert (len(ix), bool(ix.overflowed)) == (len(model.ids), model.overflowed)
        ix.unfreeze()


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_key_dtype(backend, rng, dtype):
    keys = np.concatenate([awkward_values(dtype), random_values(rng, (250,), dtype, distinct=100)])
    m, model = ks.HashMap(), DictMap(dtype, "f4")
    insert_and_compare(backend, rng, m, model, keys[:150], "last")
    assert_same_map(backend, m, model, keys)
    assert_same_items(backend, m, model)


@pytest.mark.parametrize("dtype", [*NUMBERS, np.dtype(bool)], ids=str)
def test_every_value_dtype(backend, rng, dtype):
    m, model = ks.HashMap(), DictMap("i8", dtype)
    for reduce in ["sum", "sum", "min", "last", "max", "max", "min"][2 * (dtype.kind == "b") :]:
        insert_and_compare(backend, rng, m, model, rng.integers(0, 60, 200), reduce)
        assert_same_map(backend, m, model, np.arange(70))


@pytest.mark.parametrize("dtype", [np.dtype("u1"), bfloat16, np.dtype("f8")], ids=str)
def test_vectors_of_other_widths(backend, rng, dtype):
    m, model = ks.HashMap(), DictMap("i8", dtype, value_shape=(35,))
    for reduce in ["sum", "sum", "max"]:
        insert_and_compare(backend, rng, m, model, rng.zipf(1.5, 150) % 30, reduce)
        assert_same_map(backend, m, model, np.arange(40))


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("return_won", [False, True])
@pytest.mark.parametrize("key_dtype", ["i8", "i4"])
def test_the_earliest_of_equal_values_keeps_its_bits(backend, rng, reduce, return_won, key_dtype):
    zeros, nans = np.array([0, 1 << 31], "u4"), np.array([0x7FC00000, 0xFFC00001, 0x7F800007], "u4")
    m, model = ks.HashMap(), DictMap(key_dtype, "f4")
    for _ in range(2):
        keys = rng.integers(0, 300, 1500, key_dtype)
        values = np.where(keys % 2, rng.choice(zeros, 1500), rng.choice(nans, 1500)).view("f4")
        values[rng.random(1500) < 0.3] = 1 if reduce == "min" else -1
        m.insert(on(backend, keys), on(backend, values), reduce=reduce, return_won=return_won)
        model.insert(keys, values, reduce)
        assert_same_items(backend, m, model)
