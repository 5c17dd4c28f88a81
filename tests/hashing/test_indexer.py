import numpy as np
import pytest

import keysift as ks


def indexer_of(backend, keys, **options):
    ix = ks.Indexer(**options)
    ix.insert(backend.array(keys, "i8"))
    return ix


@pytest.mark.smoke
def test_ids_follow_first_appearance_through_growth(backend):
    ix = ks.Indexer(2)
    backend.assert_same(ix.insert(backend.array([70, 10, 70, 40, 10, 90])), np.array([0, 1, 0, 2, 1, 3]))
    backend.assert_same(ix.insert([[5, 90], [70, 6]]), np.array([[4, 3], [0, 5]]))
    backend.assert_same(ix.insert(40), np.array(2))


def test_a_fixed_indexer_turns_away_later_keys(backend):
    ix = ks.Indexer(2, grow=False)
    ids, new = ix.insert(backend.array([70, 5, 10, 70, 40, 10]), mask=[True, False] + [True] * 4, return_new=True)
    backend.assert_same(ids, [0, -1, 1, 0, -1, 1])
    backend.assert_same(new, [True, False, True, False, False, False])
    assert ix.overflowed and "overflowed=True" in repr(ix)


def test_float_keys_have_one_zero_and_one_nan(backend):
    ix = ks.Indexer()
    backend.assert_same(ix.insert(backend.array([-0.0, 0.0, -np.nan, np.nan])), [0, 0, 1, 1])
    backend.assert_same(ix.keys(), [0.0, np.nan])


def test_decode(backend):
    ix = ks.Indexer(key_shape=(3,))
    backend.assert_same(ix.decode(backend.array([0])), [[0, 0, 0]])
    ix.insert(backend.array([[1, 2, 3], [4, 5, 6]], "i4"))
    expected = np.array([[[4, 5, 6], [0, 0, 0]], [[0, 0, 0], [1, 2, 3]]], "i4")
    backend.assert_same(ix.decode(backend.array([[1, -1], [2, 0]], "i1")), expected)
    backend.assert_same(ix.decode([[1, 2**70], [2**40, 0]]), expected)
    backend.assert_same(ix.decode(backend.array([2**64 - 1], "u8")), [[0, 0, 0]])
    with pytest.raises(TypeError, match="ids must be integers"):
        ix.decode(backend.array([1.0]))


@pytest.mark.parametrize("id_dtype", ["i1", "i4", "i8"])
@pytest.mark.parametrize("dtype", ["i2", "f4", "i8"])
def test_decode_gives_zero_for_an_id_without_a_key(backend, dtype, id_dtype):
    ix = ks.Indexer()
    ix.insert(backend.array([-7, 5], dtype))
    ids = backend.array([1, -1, 2, 0, np.iinfo(id_dtype).min, np.iinfo(id_dtype).max], id_dtype)
    backend.assert_same(ix.decode(ids), np.array([5, 0, 0, -7, 0, 0], dtype))


def test_reads_before_the_first_write(backend):
    ix = ks.Indexer()
    assert ix.insert([]).shape == ix.keys().shape == (0,)
    backend.assert_same(ix.lookup(backend.array([3, 4])), [-1, -1])
    assert ix.device is None


@pytest.mark.parametrize(("accumulate", "first_row"), [(False, [5, 6]), (True, [7, 9])])
def test_index_put(backend, accumulate, first_row):
    ix, table = ks.Indexer(), backend.array(np.ones((3, 2)))
    keys, values = backend.array([70, 10, 70]), backend.array([[1.0, 2], [3, 4], [5, 6]])
    expected = [first_row, [3 + accumulate, 4 + accumulate], [1, 1]]
    backend.assert_same(ix.index_put(table, keys, values, accumulate), expected)
    backend.assert_same(table, np.ones((3, 2)))
    result = ix.index_put_(table, keys, values, accumulate)
    backend.assert_same(result, expected)
    assert result is table or backend.library == "jax"


def test_index_put_skips_keys_that_are_turned_away(backend):
    table = ks.Indexer(2, grow=False).index_put(backend.array([0, 0]), [7, 8, 9, 7], [1, 2, 3, 4])
    backend.assert_same(table, [4, 2])


def test_index_put_writes_through_a_strided_view(backend):
    if backend.library == "jax":
        pytest.skip("JAX arrays do not change")
    table = backend.array(np.zeros((2, 4)))
    ks.Indexer().index_put_(table[:, ::2], [7, 8], 1.5)
    backend.assert_same(table, [[1.5, 0, 1.5, 0]] * 2)


def test_a_failed_index_put_adds_no_key(backend):
    ix, table = indexer_of(backend, [1, 2]), backend.array([0, 0, 0], "i4")
    with pytest.raises(ValueError, match=r"table must have 4 rows .* got 3"):
        ix.index_put_(table, [1, 8, 9, 8], 1)
    with pytest.raises(ValueError, match=r"table must have 2 rows .* got 1"):
        ix.index_put_(table[:1], [2], 1)
    with pytest.raises(ValueError, match="values must broadcast"):
        ix.index_put_(table, [8], [1, 2])
    with pytest.raises(TypeError, match="values is float64"):
        ix.index_put_(table, [8], backend.array([1.5]))
    with pytest.raises(TypeError, match="table must be an array"):
        ix.index_put_([0, 0, 0], [8], 1)
    with pytest.raises(ValueError, match="read-only"):
        ix.index_put_(np.broadcast_to(0, 3), [8], 1)
    assert len(ix) == 2
    backend.assert_same(ix.index_put_(table, [8, 8, 8, 1], 1), [1, 0, 1])
    ix.freeze()
    with pytest.raises(ks.FrozenError):
        ix.index_put(table, [1], 1)


def test_index_select(backend):
    ix, table = indexer_of(backend, [70, 10, 40]), np.arange(6.0).reshape(2, 3)
    backend.assert_same(ix.index_select(backend.array(table), [[40], [70]], dim=-1), table[:, [[2], [0]]])
    backend.assert_same(ix.index_select(backend.array(table), [10, 5, 40], default=-1), [[3, 4, 5], [-1] * 3, [-1] * 3])
    backend.assert_same(ix.index_select(backend.array(table[:0]), [10], default=[7, 8, 9]), [[7, 8, 9]])
    with pytest.raises(KeyError, match="key 5 is unknown"):
        ix.index_select(backend.array(table), backend.array([10, 5]))
    with pytest.raises(ValueError, match="table must have 3 rows"):
        ix.index_select(backend.array(table), [40])
    with pytest.raises(ValueError, match="dim must be"):
        ix.index_select(backend.array(table), [10], dim=2)


@pytest.mark.parametrize("accumulate", [False, True])
def test_gradients(torch_backend, rng, accumulate):
    ix = indexer_of(torch_backend, [70, 10], capacity=3, grow=False)
    table, values = (torch_backend.array(rng.random((rows, 2))).requires_grad_() for rows in (4, 5))
    gradcheck = torch_backend.torch.autograd.gradcheck
    assert gradcheck(lambda t, v: ix.index_put(t, [10, 5, 10, 6, 5], v, accumulate), (table, values))
    assert gradcheck(lambda t: ix.index_select(t, [10, 6, 10, 70], default=0.0), (table,))
    with pytest.raises(RuntimeError, match="leaf"):
        (unused := ks.Indexer()).index_put_(table, [1], 1.0)
    assert len(unused) == 0


def test_unique(backend):
    results = ks.unique(
        backend.array([[8, 3, 8], [5, 3, 3]]), return_index=True, return_inverse=True, return_counts=True
    )
    for result, expected in zip(results, [[8, 3, 5], [0, 1, 3], [[0, 1, 0], [2, 1, 1]], [2, 3, 1]], strict=True):
        backend.assert_same(result, np.array(expected))
    backend.assert_same(ks.unique(backend.array([], "i8")), np.array([], "i8"))
    with pytest.raises(TypeError, match="keys must hold"):
        ks.unique(backend.array([1j]))


def test_unique_rows_equal_numpy_reordered(backend, rng):
    keys = rng.integers(0, 9, (2000, 3), dtype=np.int32)
    rows, index, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
    results = ks.unique(backend.array(keys), return_index=True, return_counts=True, key_shape=(3,))
    for result, expected in zip(results, (rows, index, counts), strict=True):
        backend.assert_same(result, expected[np.argsort(index)])
