"""`pack` and `unpack`, against Python's own bytes."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pytest

import keysift as ks
from keysift.core.dtypes import FLOAT32, UINT32
from keysift.core.operation import Spec
from keysift.cuda.plan import Plan
from keysift.packing import ops
from tests.backends import FLOATS, NUMBERS, random_values


def canonical(array):
    if array.dtype not in FLOATS:
        return array
    with np.errstate(invalid="ignore"):
        return np.where(array != array, np.array(np.nan, array.dtype), np.where(array == 0, array.dtype.type(0), array))


def expected_words(*leaves):
    rows = [b"".join(canonical(leaf)[i].tobytes() for leaf in leaves) for i in range(len(leaves[0]))]
    return np.stack([np.frombuffer(row + bytes(-len(row) % 4), "<u4") for row in rows])


@pytest.mark.smoke
@pytest.mark.parametrize("seed", range(4))
def test_words_are_the_leaves_bytes(backend, seed):
    rng = np.random.default_rng(seed)
    dtypes = [NUMBERS[i] for i in rng.permutation(2 * len(NUMBERS))[: 1 + 7 * seed] % len(NUMBERS)]
    leaves = [random_values(rng, (300, *rng.integers(0, 4, rng.integers(3))), dtype) for dtype in dtypes]
    leaves.insert(0, rng.random((300, 1 + seed)) < 0.5)
    words = ks.pack([backend.array(leaf) for leaf in leaves])
    backend.assert_same(words, expected_words(*leaves))
    for leaf, source in zip(ks.unpack(words, [leaf[0, ...] for leaf in leaves]), leaves, strict=True):
        backend.assert_same(leaf, canonical(source))


@pytest.mark.parametrize(("entries", "widths"), [(9000, (1, 1, 1)), (3, (7, 9001, 5000)), (1, (3, 40_000, 1))])
def test_elements_that_cross_the_ends_of_tiles(backend, rng, entries, widths):
    dtypes = np.uint8, np.float64, np.float16
    leaves = [random_values(rng, (entries, width), dtype) for width, dtype in zip(widths, dtypes, strict=True)]
    words = ks.pack([backend.array(leaf) for leaf in leaves])
    backend.assert_same(words, expected_words(*leaves))
    for leaf, source in zip(ks.unpack(words, [leaf[0] for leaf in leaves]), leaves, strict=True):
        backend.assert_same(leaf, canonical(source))


class Point(NamedTuple):
    y: Any
    x: Any


@dataclasses.dataclass
class State:
    turn: Any
    at: Any


def test_leaves_are_joined_by_position_or_sorted_name():
    a, b, c, d = np.uint8([[1], [2], [3], [4]])
    for tree in {"z": d, "a": State(c, Point(a, b))}, ([a, b], None, {2: d, 1: c}):
        assert ks.pack(tree).tolist() == [[0x04030201]]
        assert ks.unpack([0x04030201], tree) == tree


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_like_gives_the_batch_and_the_dtypes(backend, batch):
    like = {"cell": np.zeros(2, np.int16), "fuel": np.float32(0)}
    tree = {"fuel": backend.array(np.full(batch, -1.5), "f2"), "cell": backend.array(np.full((*batch, 2), -1), "i1")}
    words = ks.pack(tree, like)
    backend.assert_same(words, np.broadcast_to(np.uint32([2**32 - 1, 0xBFC00000]), (*batch, 2)))
    backend.assert_same(ks.unpack(words, like)["fuel"], np.full(batch, -1.5, np.float32))


def test_words_are_keys(backend):
    words = ks.pack((backend.array([0.0, -0.0, np.nan, -np.nan, 0.0]), [True, True, True, True, False]))
    backend.assert_same(ks.Indexer(key_shape=words.shape[-1:]).insert(words), [0, 0, 1, 1, 2])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_frames(library):
    module = pytest.importorskip(library)
    frame_of = module.table if library == "pyarrow" else module.DataFrame
    user, score = np.int64([2**60 + 1, 7]), np.float32([np.nan, -0.0])
    frame = frame_of({"user": user, "score": score})
    words = ks.pack(frame)
    np.testing.assert_array_equal(words, expected_words(score, user))
    for like in frame, {"user": 0, "score": score[0]}:
        np.testing.assert_array_equal(ks.pack(frame, like), words)
        np.testing.assert_equal(ks.unpack(words, like), {"user": user, "score": abs(score)})
    with pytest.raises(ValueError, match=r"keysift\.pack"):
        ks.Indexer(key_shape=(2,)).insert(frame)
    with pytest.raises(TypeError, match=r"'name'.* must hold"):
        ks.pack(frame_of({"user": user, "name": ["a", "b"]}))
    for column in [1, None], [0.5, None]:
        with pytest.raises(ValueError, match="column 'age' of tree has missing entries"):
            ks.pack(frame_of({"age": module.array(column) if library == "pandas" else column}))


@pytest.mark.parametrize(
    ("tree", "like", "error", "message"),
    [
        ({}, None, ValueError, "at least one array"),
        ({"a": 1}, None, ValueError, r"tree\['a'\] has no batch axis"),
        (([1, 2], [3]), None, ValueError, r"tree\[1\] must have the batch shape of tree\[0\], \(2,\); got \(1,\)"),
        ([[1, 2]], [0, 0, 0], ValueError, r"must end with \(3,\)"),
        ({"a": [1]}, {"b": 0}, ValueError, r"must be a dict of \['b'\]"),
        (np.arange(3), np.int32(0), TypeError, "cannot hold without loss"),
        ([300], np.uint8(0), ValueError, "uint8 holds only"),
        ([2**24 + 1], np.float32(0), ValueError, "would round"),
        (np.array(["a"]), None, TypeError, "must hold integers"),
        ([1], np.complex64(0), TypeError, "the dtype of like must be one of"),
    ],
)
def test_bad_trees_are_refused(tree, like, error, message):
    with pytest.raises(error, match=message):
        ks.pack(tree, like)


def test_bad_words_are_refused():
    with pytest.raises(ValueError, match=r"words must have shape \[\.\.\., 2\]"):
        ks.unpack(np.zeros((2, 3), np.uint32), 0.0)
    with pytest.raises(TypeError, match="words must be uint32"):
        ks.unpack(np.zeros((2, 2)), 0.0)


@pytest.mark.parametrize("library", ["flax.struct", "chex"])
def test_jax_dataclasses_under_jit(jax_backend, library):
    jax, module = jax_backend.jax, pytest.importorskip(library)

    @module.dataclass
    class Puzzle:
        tiles: Any
        blank: Any

    tiles, blank = np.uint8([[1, 2, 0], [0, 2, 1]]), np.int16([2, 0])
    state = Puzzle(tiles=jax_backend.array(tiles), blank=jax_backend.array(blank))
    with jax.enable_x64(False):
        like = jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf[0], state))
        words = jax.jit(lambda state: ks.pack(state, like))(state)
        jax_backend.assert_same(words, expected_words(blank, tiles))
        jax_backend.assert_same(jax.vmap(lambda one: ks.pack(one, one))(state), expected_words(blank, tiles))
        back = jax.jit(lambda words: ks.unpack(words, like))(words)
    assert type(back) is Puzzle
    jax_backend.assert_same(back.tiles, tiles)


def test_kernels_compile(offline_gpu):
    Plan(offline_gpu, ops.PACK, 1, Spec((9,), FLOAT32))
    Plan(offline_gpu, ops.UNPACK, (((), FLOAT32),), Spec((9, 1), UINT32))
    offline_gpu.assert_compiled_all("packing")
