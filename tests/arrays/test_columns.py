"""Columns and frames of pandas, Arrow and Polars keep their integers and their names."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import keysift as ks
from tests.backends import assert_same_bits

B = 2**60


def polars():
    return pytest.importorskip("polars")


COLUMNS = {
    "pandas": lambda data: pd.Series(data, dtype="Int64"),
    "pandas array": lambda data: pd.array(data, dtype="UInt64"),
    "pandas index": lambda data: pd.Index(data, dtype="Int64"),
    "pandas on arrow": lambda data: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(data))),
    "pandas category": lambda data: pd.Series(pd.Categorical(data, sorted(set(data) - {None}))),
    "arrow": pa.array,
    "arrow slice": lambda data: pa.array([None, *data])[1:],
    "arrow chunks": lambda data: pa.chunked_array([data[:1], [], data[1:]], pa.int64()),
    "arrow dictionary": lambda data: pa.array(data).dictionary_encode(),
    "arrow dictionary with null": lambda data: pa.array(data).dictionary_encode("encode"),
    "polars": lambda data: polars().Series(data),
}
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "pandas index": lambda data: pd.MultiIndex.from_frame(pd.DataFrame(data)),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "polars": lambda data: polars().DataFrame(data),
}
column = pytest.fixture(lambda request: COLUMNS[request.param], params=COLUMNS, name="column")
frame = pytest.fixture(lambda request: FRAMES[request.param], params=FRAMES, name="frame")


def test_a_null_never_merges_ids(column):
    assert ks.unique(column([B + 1, B + 2, B + 1])).tolist() == [B + 1, B + 2]
    assert ks.Indexer().insert(column([5, None, 5])).tolist() == [0, 1, 0]
    assert_same_bits(ks.unique(column([B, None])), np.array([B, np.nan]))
    for given in (column([B + 1, B + 2, None]), [column([B + 1, None])]):
        with pytest.raises(ValueError, match=r"keys has missing entries.*mask="):
            ks.Indexer().insert(given)
    for call in (ks.Indexer(key_dtype="int64").insert, ks.Indexer(key_dtype="int64").lookup):
        with pytest.raises(ValueError, match=r"keys has missing entries.*mask="):
            call(column([5, None]))


def test_columns_move_to_any_place(backend):
    m = ks.HashMap()
    m.insert(backend.array([B + 1]), 4)
    m.insert(pa.array([B + 2, 0]), pd.Series([5, 6], dtype="Int64"), mask=pd.array([True, False]))
    backend.assert_same(m.get(pd.Index([B + 1, B + 2, 0])), [4, 5, -1])
    with pytest.raises(ValueError, match="mask has missing entries"):
        m.erase([1, 2], mask=pa.array([True, None]))


def test_a_null_ranks_above_every_score():
    assert ks.topk(pa.array([1.0, None, np.inf]), 2).indices.tolist() == [1, 2]


def test_a_frame_is_one_key_for_each_row(frame):
    keys = frame({"a": [B + 1, B + 2, B + 1], "b": np.array([7, 7, 7], "i4")})
    assert ks.unique(keys, key_shape=(2,)).tolist() == [[B + 1, 7], [B + 2, 7]]
    assert ks.unique(frame({"a": [1, 2], "b": [0.5, 0.5]}), key_shape=(2,)).tolist() == [[1, 0.5], [2, 0.5]]
    for other in (np.array([7, 7], "u8"), [0.5, 0.5]):
        with pytest.raises(ValueError, match=f"column 'a' of keys holds {B + 1}"):
            ks.unique(frame({"a": [B + 1, B + 2], "b": other}), key_shape=(2,))
    with pytest.raises(TypeError, match=r"column 'b' of keys.*factorize"):
        ks.unique(frame({"a": [1], "b": ["x"]}), key_shape=(2,))
    with pytest.raises(TypeError, match=r"column 'b' of keys.*int64"):
        ks.unique(frame({"a": [1], "b": [datetime.datetime(2020, 1, 1)]}), key_shape=(2,))


def test_nested_and_lazy_polars():
    pl = polars()
    assert ks.unique(pl.Series([[B + 1, 2]], dtype=pl.Array(pl.Int64, 2)), key_shape=(2,)).tolist() == [[B + 1, 2]]
    for keys in (pl.Series([[B + 1, None]], dtype=pl.Array(pl.Int64, 2)), pl.Series([{"a": B + 1, "b": 0.5}])):
        with pytest.raises(ValueError, match=str(B + 1)):
            ks.unique(keys)
    with pytest.raises(TypeError, match="collect"):
        ks.unique(pl.LazyFrame({"a": [1]}))
    with pytest.raises(TypeError, match="64 bits"):
        ks.unique(pl.Series([1], dtype=pl.Int128))


def test_what_numpy_reads_stays_readable():
    for twice in (pd.DataFrame([[1, 2]], columns=["a", "a"]), pa.table([[1], [2]], names=["a", "a"])):
        assert ks.merge_by_key([0], twice, [1], twice)[1].tolist() == [[1, 2], [1, 2]]
    for values in ([1j], np.array([1], "M8[s]"), np.array([1], "f2"), pd.arrays.SparseArray([3]), [True]):
        series = pd.Series(values)
        assert_same_bits(ks.merge_by_key([0], series, [1], series)[1], np.tile(np.asarray(series), 2))
    assert ks.unique(pd.MultiIndex.from_arrays([[4, 4]]), key_shape=(1,)).tolist() == [[4]]
    assert ks.unique(pd.RangeIndex(2)).tolist() == [0, 1]
    assert ks.unique(pd.DataFrame({"a": [1], "b": [2]})[:0], key_shape=(2,)).shape == (0, 2)


def test_frames_pair_by_name(frame):
    xy, yx, xz = frame({"x": [1], "y": [2]}), frame({"y": [4], "x": [3]}), frame({"x": [3], "z": [4]})
    assert ks.merge_by_key([0], {"at": xy}, [1], {"at": yx})[1]["at"].tolist() == [[1, 2], [3, 4]]
    assert ks.merge_by_key([0], pd.DataFrame({"x": [1], "y": [2]}), [1], yx)[1].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=r"b_values must have the columns of a_values, \['x', 'y'\]"):
        ks.merge_by_key([0], xy, [1], xz)
    ix = ks.Indexer()
    assert ix.index_put(xy, [9], yx).tolist() == ix.index_select(xy, [8], default=yx).tolist() == [[3, 4]]


def test_a_container_refuses_its_columns_in_another_order(frame):
    xy, yx = frame({"x": [1], "y": [2]}), frame({"y": [4], "x": [3]})
    m, queue = ks.HashMap(), ks.PriorityQueue()
    for write in (m.insert, queue.push):
        write([0], xy)
        write([1], np.array([[5, 6]]))
    for call in (m.insert, m.get, queue.push):
        with pytest.raises(ValueError, match=r"columns \['x', 'y'\] in that order"):
            call([2], yx)
    assert m.items()[1].tolist() == queue.pop(2).values.tolist() == [[1, 2], [5, 6]]
