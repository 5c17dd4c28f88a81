"""`sorted`, `lengths`, `dim`, `rows` and `index_dtype`, and the kernels for rows of equal or like length."""

import tracemalloc

import numpy as np
import pytest

import keysift as ks
from keysift.cpu import pool
from keysift.selection import tuning
from tests.backends import bfloat16, random_values
from tests.selection import oracle
from tests.selection.test_paths import PATTERNS, both_sizes, graph

both_orders = pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "unsorted"])


@both_sizes
@pytest.mark.parametrize("k", [4, 13, 200, 6000])
def test_unsorted_wanted_rows(backend, rng, few, k):
    row_ptr, edges = graph(rng, few)
    scores, rows = PATTERNS["ties"](rng, edges), rng.permutation([-1, 5, 5, *range(row_ptr.size - 1)])
    arguments = backend.array(row_ptr), backend.array(scores), k
    result = ks.segment_topk(*arguments, rows=backend.array(rows.astype("i2")), sorted=False, index_dtype="int32")
    members = [*oracle.segments(row_ptr), np.arange(0)]
    values, indices = oracle.expected_topk([members[r] for r in rows], scores, k, in_order=False)
    oracle.assert_topk(backend, result, (values, indices.astype(np.int32)))


def test_wanted_rows_with_heads(backend, rng):
    row_ptr, scores = oracle.row_ptr_of([3, 0, 70, 9], start=2), rng.standard_normal((90, 3), np.float32)
    result = ks.segment_topk(backend.array(row_ptr), backend.array(scores), 5, rows=[3, -1, 2, 3, 0], largest=False)
    members = [*oracle.segments(row_ptr), np.arange(0)]
    oracle.assert_topk(backend, result, oracle.expected_topk([members[r] for r in (3, -1, 2, 3, 0)], scores, 5, False))


def test_only_wanted_rows_are_checked(backend):
    row_ptr, scores = backend.array(np.array([0, 2, 1, 99])), backend.array(np.array([4, 6, 5], np.float32))
    assert backend.numpy(ks.segment_topk(row_ptr, scores, 1, rows=[0], check=True).indices).tolist() == [[1]]
    for row, fault in (1, "never decrease"), (2, "between 0 and"), (3, r"rows\[1\] = 3"), (-2, r"rows\[1\] = -2"):
        with pytest.raises(ValueError, match=fault):
            ks.segment_topk(row_ptr, scores, 1, rows=[0, row], check=True)
    unchecked = ks.segment_topk(row_ptr, scores, 1, rows=[3, -2, 2**31 - 1, 1, 2], check=False)
    assert backend.numpy(unchecked.indices).tolist() == [[-1], [-1], [-1], [-1], [1]]


@pytest.mark.parametrize(
    ("shape", "k"), [((9, 20), 4), ((9, 700), 40), ((9, 5000), 40), ((9, 5000), 300), ((5, 30_000), 6000)], ids=str
)
@both_orders
def test_lengths(backend, rng, shape, k, in_order):
    lengths = np.array([-3, 1, shape[1] + 9, k, *rng.integers(0, shape[1], shape[0] - 4)])
    oracle.check_dense(backend, PATTERNS["ties"](rng, shape), k, in_order=in_order, lengths=lengths)


@pytest.mark.parametrize("dim", [0, -2, 2])
def test_dim(backend, rng, dim):
    scores = rng.standard_normal((6, 5, 7), np.float32)
    moved = np.moveaxis(scores, dim, -1)
    lengths = rng.integers(0, 8, moved.shape[:-1])
    result = ks.topk(backend.array(scores), 4, dim=dim, lengths=backend.array(lengths))
    oracle.assert_topk(
        backend, result, [np.moveaxis(x, -1, dim) for x in oracle.expected_dense(moved, 4, lengths=lengths)]
    )


@pytest.mark.parametrize(("length", "k"), [(20, 4), (701, 40), (5003, 300)])
def test_views(backend, rng, length, k):
    scores = rng.standard_normal((2, 3, length + 6), np.float32)
    view = backend.array(scores)[..., 1:-5]
    oracle.assert_topk(backend, ks.topk(view, k), oracle.expected_dense(scores[..., 1:-5], k))


def test_views_are_read_in_place():
    row = np.arange(50_000, dtype=np.float32)
    tracemalloc.start()
    best = ks.topk(np.broadcast_to(row, (200, row.size)), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert best.indices.tolist() == [[row.size - 1]] * 200
    assert peak < 100 * row.nbytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 2}, ValueError, "dim must be from -2 to 1"),
        ({"dim": 0.5}, TypeError, "dim must be an integer"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must have the shape \[2\]"),
        ({"lengths": np.ones(2)}, TypeError, "lengths must hold integers"),
        ({"index_dtype": "int16"}, TypeError, "int32 or int64"),
        ({"sorted": "no"}, TypeError, "sorted must be True or False"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ks.topk(np.zeros((2, 3), np.float32), 1, **options)


@pytest.mark.parametrize("k", [3, 1500])
def test_a_long_row_in_pieces(rng, monkeypatch, k):
    monkeypatch.setattr(pool, "parts_for", lambda work, grain: 1 if work < 2 * grain else 4)
    row_ptr = oracle.row_ptr_of([9, 250_000, 70], start=1)
    scores, members = PATTERNS["normal"](rng, row_ptr[-1]).round(2), oracle.segments(row_ptr)
    np.testing.assert_array_equal(ks.segment_topk(row_ptr, scores, k), oracle.expected_topk(members, scores, k))
    np.testing.assert_array_equal(ks.segment_topk_mask(row_ptr, scores, k), oracle.expected_mask(members, scores, k))
    np.testing.assert_array_equal(ks.topk(scores, k, sorted=False), oracle.expected_dense(scores, k, in_order=False))


def fools_the_sample(rng, size):
    """The best scores are those that a sample of evenly spaced runs sees, so too few others reach its bound."""
    scores = rng.standard_normal(size, np.float32)
    for runs in 256, 512, 1024:
        gap = size // (8 * runs) * 8
        scores[(np.arange(runs // 8) * gap + gap // 16 * 8)[:, None] + np.arange(4)] += 10
    return scores


@pytest.mark.parametrize("pattern", [*PATTERNS.values(), fools_the_sample], ids=[*PATTERNS, "fools the sample"])
def test_streamed_patterns(backend, rng, pattern):
    oracle.check_dense(backend, np.stack([pattern(rng, 40_003) for _ in range(2)]), 1000)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", bfloat16, "i4", "f8"], ids=str)
def test_streamed_dtypes(gpu_backend, rng, dtype):
    rows = 20 if gpu_backend.emulated else 300
    scores = random_values(rng, (rows, 9001), dtype)
    scores[0], scores[1] = random_values(rng, 9001, dtype, distinct=12), scores[1, 0]
    for largest in True, False:
        oracle.check_dense(gpu_backend, scores, 150, largest, in_order=largest)


@both_orders
@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [(33, 3, "f4"), (100, 16, bfloat16), (50, 60, "i1"), (301, 30, "i4"), (1024, 128, "f4"), (257, 100, "f2")],
    ids=str,
)
def test_many_short_equal_rows(gpu_backend, rng, length, k, dtype, in_order):
    rows = tuning.NETWORK_ROWS_PER_MULTIPROCESSOR * (4 if gpu_backend.emulated else 150) + 3
    scores = random_values(rng, (rows, length), dtype, distinct=length)
    lengths = rng.integers(-5, 2 * length, rows)
    oracle.check_dense(gpu_backend, scores, k, largest=in_order, in_order=in_order, lengths=lengths)


@pytest.mark.parametrize(("heads", "k", "dtype"), [((), 10, "f4"), ((), 40, "f2"), ((3,), 8, bfloat16)], ids=str)
def test_many_like_rows(gpu_backend, rng, heads, k, dtype):
    lengths = np.concatenate([rng.poisson(50, 700), rng.poisson(9, 300), rng.poisson(200, 200)])
    lengths[[3, 40, 41, 500]] = 0, 200, 1500, 7
    row_ptr = oracle.row_ptr_of(lengths, start=1)
    scores = random_values(rng, (row_ptr[-1], *heads), dtype, distinct=300)
    oracle.check_segments(gpu_backend, row_ptr, scores, k)
    oracle.check_segment_mask(gpu_backend, row_ptr, scores, lengths // 2 - 5)


@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "u8"])
def test_winners_by_radix_sort(gpu_backend, rng, monkeypatch, dtype):
    """As for a far larger k. Plans are cached, so no other test may use these shapes."""
    monkeypatch.setattr(tuning, "RADIX_SORTED_K", dict.fromkeys((1, 2, 4, 8), 0))
    scores = random_values(rng, (3, 27_001), dtype)
    oracle.check_dense(gpu_backend, scores, 12_000, lengths=np.array([27_001, 0, 9000]))
    oracle.check_dense(gpu_backend, scores, 8500)
    if dtype == "f2":
        oracle.check_segments(gpu_backend, np.array([1, 50, 20_000, 27_000]), scores.T.copy(), 8500, largest=False)
