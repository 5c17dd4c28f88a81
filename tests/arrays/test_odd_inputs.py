"""Lists that NumPy would change, keys of unusual kinds, and arguments that no call can serve."""

import collections
import datetime
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from safetensors import safe_open

import keysift as ks
from keysift.backends import literals
from keysift.core import dtypes
from tests.backends import FLOATS

B = 2**60


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_which_integers_a_float_holds(rng, dtype):
    numbers = [int(rng.integers(-(2**bits), 2**bits)) << int(rng.integers(130)) for bits in range(1, 60)] + [65504]
    for number in numbers + [2**power + 1 for power in range(60)]:
        with np.errstate(over="ignore"):
            held = float(np.array(float(number)).astype(dtype))
        assert literals.is_rounded(number, dtypes.named(dtype.name)) == (held != number), number


def test_integers_in_a_list_of_floats_are_not_rounded():
    mixed = [B + 1, B + 2, np.nan]
    for call in (
        ks.unique,
        lambda x: ks.unique(collections.deque(x)),
        lambda x: ks.topk(x, 1),
        lambda x: ks.HashMap().insert([1, 2, 3], x),
        lambda x: ks.PriorityQueue().push(x),
        lambda x: ks.merge(x[:2], [0.5]),
        lambda x: ks.unique([np.array(x[:2]), np.array([0.5, 0.5])]),
    ):
        with pytest.raises(ValueError, match=f"holds the integer {B + 1}"):
            call(mixed)
    assert ks.Indexer().lookup(mixed).tolist() == [-1, -1, -1]
    assert ks.topk([B, 10**30, 0.5, np.inf], 3).values.tolist() == [np.inf, 1e30, B]


def test_an_integer_in_a_float_key_is_never_rounded(backend):
    m = ks.HashMap()
    m.insert(backend.array([2**24, 0, 0.1], "f4"), 1)
    for keys in ([2**24 + 1], 2**24 + 1, np.int64(2**24 + 1), [0.5, 10**40], range(2**24, 2**24 + 2)):
        with pytest.raises(ValueError, match="float32 would round"):
            m.insert(keys, 2)
    m.erase([2**24 + 1])
    backend.assert_same(m.get([2**24 + 1, 2**24, 0.1, 2.0**24 + 1, 10**400]), [-1, 1, 1, 1, -1])
    backend.assert_same(m.contains(2**24 + 1), False)


@pytest.mark.filterwarnings("ignore:Warning. converting a masked")
def test_masked_entries_are_never_read_as_data():
    whole, holed = np.ma.array([1, 2], mask=[0, 0]), np.ma.array([1, 2], mask=[0, 1])
    assert ks.unique([whole, whole]).tolist() == [1, 2]
    for given in (holed, [whole, holed], [[1, 2], holed], ([[1, 2]], [holed]), list(holed), [[1, 2], list(holed)]):
        with pytest.raises(TypeError, match="keys has masked entries"):
            ks.unique(given)
    ix = ks.Indexer()
    ix.insert([5, 6])
    for call in (lambda: ix.index_put(holed, [5], 0), lambda: ix.index_select(holed, [6], default=0)):
        with pytest.raises(TypeError, match="table has masked entries"):
            call()


@pytest.mark.parametrize("key_shape", [(), (3,), (9,)], ids=str)
def test_bool_keys(backend, rng, tmp_path, key_shape):
    keys = rng.random((20, *key_shape)) < 0.5
    distinct, first, counts = np.unique(keys, return_index=True, return_counts=True, axis=0)
    m, ix = ks.HashMap(key_shape=key_shape), ks.Indexer(key_dtype=bool, key_shape=key_shape)
    m.insert(backend.array(keys), 1, reduce="sum")
    backend.assert_same(ix.decode(ix.insert(backend.array(keys))), keys)
    backend.assert_same(ks.unique(backend.array(keys), key_shape=key_shape), keys[np.sort(first)])
    backend.assert_same(m.contains(np.full(key_shape, 2).tolist()), False)
    ks.save(m, tmp_path / "m")
    with safe_open(tmp_path / "m", "np") as file:
        assert json.loads(file.metadata()["keysift"])["version"] == 2
    for copy in (ks.load(tmp_path / "m", device=backend.device), pickle.loads(pickle.dumps(m))):
        assert [part.tolist() for part in copy.items()] == [distinct.tolist(), counts.tolist()]


class OnlyDlpack:
    def __dlpack__(self, **options):
        return np.arange(3).__dlpack__(**options)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        (np.array([1], "M8[s]"), 'view."int64"'),
        (np.array([1], "m8[s]"), 'view."int64"'),
        ([datetime.date(2020, 1, 1)], 'view."int64"'),
        (pd.Series(pd.to_datetime([0], utc=True)), 'view."int64"'),
        (["a"], "factorize"),
        (np.array(["a"], object), "factorize"),
        (pd.Series(["a", None]), "factorize"),
        (pd.Categorical(["a"]), "factorize"),
        (pd.Series([1], dtype=object), "astype"),
        (scipy.sparse.csr_matrix(np.eye(2)), "indptr"),
        (scipy.sparse.coo_array(np.eye(2)), "toarray"),
        (OnlyDlpack(), "from_dlpack"),
        ({1: 2}.keys(), "list"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_names_the_conversion(backend, keys, remedy):
    m = ks.HashMap()
    m.insert(backend.array([1]), 1)
    for call in (ks.unique, m.get, lambda keys: m.insert(keys, 1), lambda keys: ks.topk(keys, 1)):
        with pytest.raises(TypeError, match=remedy):
            call(keys)


@pytest.mark.parametrize("size", [2**62, 10**30])
def test_absurd_sizes(backend, size):
    scores, ids = backend.array([1.0, 2.0]), backend.array([0, 2])
    for name, call in [
        ("k", lambda: ks.topk(scores, size)),
        ("k", lambda: ks.segment_topk(ids, scores, size)),
        ("k", lambda: ks.group_topk(ids, scores, size, 3)),
        ("num_groups", lambda: ks.group_topk_mask(ids, scores, 1, size)),
        ("capacity", lambda: ks.HashMap(size)),
        ("n", lambda: ks.Indexer().reserve(size)),
        ("n", lambda: ks.PriorityQueue().pop(size)),
        ("key_shape", lambda: ks.Indexer(key_shape=size)),
        ("value_shape", lambda: ks.HashMap(value_shape=(2**31, 2**31))),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be at most"):
            call()
    with pytest.raises(ValueError, match="keys is a range"):
        ks.unique(range(size))
    backend.assert_same(ks.sample(scores, size, size**20, min_p=size**20, seed=0), 1)


def test_cycles():
    loop, tree, late = [], {}, [1.0]
    loop += [loop, loop]
    tree["self"] = tree
    late.append(late)
    for call in (
        lambda: ks.merge_by_key([1], tree, [2], tree),
        lambda: ks.merge_by_key([1], loop, [2], loop),
        lambda: ks.PriorityQueue().push([1], tree),
        lambda: ks.PriorityQueue(value_like=loop),
        lambda: ks.Indexer().insert(loop),
        lambda: ks.Indexer(key_dtype=int).lookup(loop),
        lambda: ks.sample([1.0], top_k=loop),
        lambda: ks.sample([1.0], top_p=late),
    ):
        with pytest.raises(ValueError, match="contains itself"):
            call()


def test_empty_arrays_are_never_read(backend):
    ids, floats, flags = (backend.array([], dtype) for dtype in ("i8", "f4", bool))
    one, m = backend.array([1.0], "f4"), ks.HashMap()
    m.insert(backend.array([4]), one)
    m.insert(ids, floats, mask=flags)
    m.erase(ids, mask=flags)
    assert (len(m), m.get(ids, floats).shape) == (1, (0,))
    backend.assert_same(ks.merge_by_key(floats, ids, one, backend.array([7]))[1], [7])
    backend.assert_same(ks.merge_by_key(one, backend.array([7]), floats, ids)[1], [7])
    backend.assert_same(ks.group_topk(ids, floats, 1, 2).indices, [[-1], [-1]])
    backend.assert_same(ks.segment_topk_mask(backend.array([0]), one, ids), [False])
    backend.assert_same(ks.sample(backend.array(np.zeros((2, 0), "f4")), seed=0), [-1, -1])
    backend.assert_same(ks.sample(backend.array(np.zeros((0, 2), "f4")), ids, seed=ids), [])
