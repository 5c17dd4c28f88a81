"""`segment_sample`: its law by chi-square, its form, and its bits on every device."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import keysift as ks
from tests.backends import FLOATS
from tests.selection import oracle
from tests.selection.test_paths import both_sizes, graph

both_ways = pytest.mark.parametrize("replace", [False, True], ids=["distinct", "replace"])


def assert_law(counts, probabilities):
    expected = np.sum(counts) * np.divide(probabilities, np.sum(probabilities))
    assert stats.chisquare(counts, expected).pvalue > 1e-4


def law_of_draws(weights, k, replace):
    """The probability of each result, from every sequence of draws."""
    law = Counter()
    members = np.flatnonzero(weights).tolist()
    for draws in itertools.product(members, repeat=k) if replace else itertools.permutations(members, k):
        left = [weights.sum() - (0 if replace else weights[list(draws[:i])].sum()) for i in range(k)]
        law[draws if replace else tuple(sorted(draws))] += np.prod(weights[list(draws)] / left)
    return law


@both_ways
@pytest.mark.parametrize("weights", [None, [1, 0.3, 0, 2.5, 1.9, 4, 1]], ids=["uniform", "weighted"])
def test_the_law_of_whole_results(weights, replace):
    law = law_of_draws(np.array(weights or [1.0] * 7), 3, replace)
    drawn = ks.segment_sample([0, 7], 3, rows=np.zeros(300_000, int), weights=weights, replace=replace, seed=1)
    results, counts = np.unique(drawn @ [49, 7, 1], return_counts=True)
    assert results.tolist() == sorted(np.dot(list(law), [49, 7, 1]))
    assert_law(counts, [law[result] for result in sorted(law)])


@pytest.mark.parametrize(("length", "k"), [(5000, 15), (70, 64), (100, 90), (3 << 40, 5), (3 << 40, 70)])
def test_uniform_draws_cover_long_rows_evenly(length, k):
    drawn = ks.segment_sample([8, 8 + length], k, rows=np.zeros(4000, int), seed=2) - 8
    assert (np.diff(drawn) > 0).all()
    assert_law(np.bincount(drawn.ravel() * 10 // length), np.ones(10))


@both_ways
@pytest.mark.parametrize("scale", [1e-320, 1e-40, 1.0, 1e307])
def test_weights_count_by_their_ratios(scale, replace):
    weights = np.arange(1, 9)
    drawn = ks.segment_sample([0, 8], 1, rows=np.zeros(20_000, int), weights=weights * scale, replace=replace, seed=3)
    assert_law(np.bincount(drawn.ravel()), weights)


def test_weights_that_are_no_positive_numbers():
    weights, rows = [np.nan, np.inf, -1, 1e308, 0, np.inf, -np.inf], np.zeros(2000, int)
    for replace in False, True:
        drawn = ks.segment_sample([0, 7], 1, rows=rows, weights=weights, replace=replace, seed=4)
        assert set(drawn.ravel()) == {1, 5}
        assert_law(np.bincount(drawn.ravel())[[1, 5]], [1, 1])
        assert ks.segment_sample([0, 1], 2, weights=weights, replace=replace, seed=4).tolist() == [[-1, -1]]
    assert ks.segment_sample([0, 7], 4, weights=weights, seed=4).tolist() == [[1, 3, 5, -1]]


def check_draws(backend, row_ptr, k, weights=None, replace=False, **options):
    """Checks the form of each row, and that the device gives the bits of NumPy's backend."""
    arrays = {name: backend.array(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    given = None if weights is None else backend.array(weights)
    drawn = backend.numpy(ks.segment_sample(backend.array(row_ptr), k, weights=given, replace=replace, **arrays))
    for row, positions in zip(options.get("rows", itertools.count()), drawn, strict=False):
        members = np.arange(*row_ptr[row : row + 2]) if row >= 0 else np.arange(0)
        members = members if weights is None else members[weights[members].astype(float) > 0]
        count = k * bool(members.size) if replace else min(k, members.size)
        assert np.isin(positions[:count], members).all()
        assert (positions[count:] == -1).all()
        assert replace or (np.diff(positions[:count]) > 0).all()
    return drawn, lambda: ks.segment_sample(row_ptr, k, weights=weights, replace=replace, **options)


@both_ways
@pytest.mark.parametrize("k", [1, 15, 64, 65, 3000])
def test_uniform_bits(backend, rng, on_cpu, k, replace):
    row_ptr, _ = graph(rng, few=True)
    rows = rng.integers(-1, row_ptr.size - 1, 20 if k > 100 else 150)
    drawn, again = check_draws(backend, row_ptr, k, replace=replace, rows=rows, seed=-5, offset=2**40)
    np.testing.assert_array_equal(drawn, on_cpu(again))


@both_sizes
@pytest.mark.parametrize(("k", "replace"), [(4, False), (15, False), (200, False), (15, True), (600, True)])
def test_weighted_bits(backend, rng, on_cpu, few, k, replace):
    row_ptr, edges = graph(rng, few)
    row_ptr = np.concatenate([row_ptr[0] + 60 * np.arange(-200, 0), row_ptr]) + 12_000 if not few else row_ptr
    weights = rng.exponential(size=edges).astype(np.float32) * (
        rng.random(edges) < rng.random(edges // 64 + 1).repeat(64)[:edges]
    )
    weights[row_ptr[np.diff(row_ptr).argmax()] + 50 :][:9000] = 0
    drawn, again = check_draws(backend, row_ptr, k, weights, replace, seed=6, index_dtype="int32")
    np.testing.assert_array_equal(drawn, on_cpu(again))


@pytest.mark.parametrize(
    ("lengths", "k"), [([70_001], 3000), ([3, 0, 90_000, 9000, 2], 15), ([32, 33, 2048, 2049, 4096, 1], 300)]
)
def test_long_rows_drawn_in_pieces(backend, rng, on_cpu, lengths, k):
    row_ptr = oracle.row_ptr_of(np.array(lengths))
    weights = rng.exponential(size=row_ptr[-1]).astype(np.float32)
    weights[:3] = weights[30_000:65_000] = 0
    drawn, again = check_draws(backend, row_ptr, k, weights, True, seed=6)
    np.testing.assert_array_equal(drawn, on_cpu(again))


@pytest.mark.parametrize(("count", "k"), [(9, 300), (40_003, 2)])
def test_wanted_rows_with_more_pieces_than_room(backend, rng, on_cpu, count, k):
    row_ptr, weights = np.array([0, 5000, 5000, 5003, 5040, 5060]), rng.exponential(size=5060)
    rows = rng.choice([-1, 1, 2, 2, 2, 3, 4], count)
    rows[:: count // 8] = 0
    options = {"weights": weights, "rows": rows}
    drawn = ks.segment_sample(
        backend.array(row_ptr), k, replace=True, seed=2, **{name: backend.array(each) for name, each in options.items()}
    )
    backend.assert_same(drawn, on_cpu(ks.segment_sample, row_ptr, k, replace=True, seed=2, **options))


@both_ways
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_weight_gives_the_same_bits(backend, rng, on_cpu, dtype, replace):
    """Random bits make weights of every size, subnormal ones included."""
    row_ptr, size = oracle.row_ptr_of(rng.integers(0, 60, 60)), np.dtype(dtype).itemsize
    bits = rng.integers(0, 2 ** (8 * size), row_ptr[-1], f"u{size}") >> rng.choice([0, 8], row_ptr[-1]).astype(
        f"u{size}"
    )
    weights = bits.view(dtype)
    weights[::50] = np.inf
    with np.errstate(invalid="ignore"):
        drawn, again = check_draws(backend, row_ptr, 9, weights, replace, seed=rng.integers(-99, 99, 60))
    np.testing.assert_array_equal(drawn, on_cpu(again))


@both_ways
@pytest.mark.parametrize("k", [15, 65])
def test_rows_past_32_bits(backend, on_cpu, k, replace):
    row_ptr = np.array([5, 2**32 + 4, 2**33 + 4, 2**45])
    drawn = backend.numpy(ks.segment_sample(backend.array(row_ptr), k, replace=replace, seed=7))
    assert ((drawn >= row_ptr[:-1, None]) & (drawn < row_ptr[1:, None])).all()
    np.testing.assert_array_equal(drawn, on_cpu(ks.segment_sample, row_ptr, k, replace=replace, seed=7))


def test_seeds_go_by_result_row(backend):
    row_ptr = backend.array(np.array([0, 1000, 2000]))

    def draw(rows, **options):
        return backend.numpy(ks.segment_sample(row_ptr, 15, rows=rows, **options)).tolist()

    first, second = draw([1, 1], seed=8)
    assert first != second
    assert [first] == draw([1], seed=8) == draw([1], seed=backend.array(np.array(8))) != draw([1], seed=8, offset=1)
    assert draw([0, 1], seed=[3, 4], offset=[5, 6])[1:] == draw([1], seed=[4], offset=6) != draw([1], seed=[4])


def test_generators():
    first, second = (ks.segment_sample([0, 1000], 15, generator=np.random.default_rng(9)) for _ in range(2))
    assert first.tolist() == second.tolist() != ks.segment_sample([0, 1000], 15).tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": [1.0, 2.0]}, ValueError, r"between 0 and len\(weights\) = 2"),
        ({"weights": np.arange(3)}, TypeError, "weights must hold floats"),
        ({"weights": np.ones((3, 1))}, ValueError, r"weights must have the shape \[edges\]"),
        ({"rows": [2]}, ValueError, r"rows\[0\] = 2"),
        ({"rows": [[0]]}, ValueError, "rows must be a flat list"),
        ({"rows": np.zeros(1)}, TypeError, "rows must hold integers"),
        ({"seed": [1]}, ValueError, r"seed must be a scalar or have the shape \[2\]"),
        ({"seed": 1, "generator": np.random.default_rng(0)}, ValueError, "both"),
        ({"offset": 0.5}, TypeError, "offset must be an integer"),
        ({"row_ptr": [0, 2**32], "index_dtype": "int32"}, ValueError, "index_dtype"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ks.segment_sample(**{"row_ptr": [0, 1, 3], "k": 2, **options})
