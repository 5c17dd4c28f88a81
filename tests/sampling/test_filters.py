"""Which tokens are kept, and what the two filters return for them."""

import numpy as np
import pytest

import keysift as ks
from tests.backends import bfloat16
from tests.sampling.oracle import assert_filters_agree, distribution, varied_batch

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("logits", [False, True], ids=["probs", "logits"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16], ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize(("count", "vocab"), [(10, 1), (30, 7), (40, 1001), (60, 9001), (8, 50_257), (40, 128_256)])
def test_kept_sets_are_those_of_a_sort(backend, logits, dtype, count, vocab):
    if backend.emulated:
        count = min(count, 30 if vocab < 10_000 else 2)
    rows, filters = varied_batch(np.random.default_rng([vocab, logits]), count, vocab, logits, dtype)
    assert_filters_agree(backend, rows, logits, **filters)


@pytest.mark.parametrize("filters", [{}, {"top_k": 40}, {"top_k": 2000}, {"top_p": 0.8}, {"min_p": 0.01}], ids=str)
def test_filtered_values(backend, rng, filters):
    row = (2 * rng.normal(size=3000)).astype(np.float32)
    probs = np.exp(row)
    expected = distribution(probs, False, **filters)
    np.testing.assert_allclose(backend.numpy(ks.filter_probs(backend.array(probs), **filters)), expected, rtol=3e-7)
    kept = distribution(row, True, temperature=0.7, **filters) > 0
    scaled = np.where(kept, row / np.float32(0.7), np.float32(-INF))
    backend.assert_same(ks.filter_logits(backend.array(row), temperature=0.7, **filters), scaled)


@pytest.mark.parametrize("batch", [1, 7, 8, 300])
def test_ties_go_to_the_lower_index_in_any_batch(backend, batch):
    rows = backend.array([[2, 7, 2, 2, 0]] * batch, np.float32)
    backend.assert_same(ks.filter_logits(rows, 2), [[2, 7, -INF, -INF, -INF]] * batch)
    assert set(backend.numpy(ks.sample(rows, 2, seed=0))) <= {0, 1}


@pytest.mark.parametrize("top_k", [0, 4], ids=["no k", "k"])
@pytest.mark.parametrize(
    ("probs", "filters", "expected"),
    [
        ([1, 1, 1, 1], {"top_p": 0.5}, [0.5, 0.5, 0, 0]),
        ([1, 1, 1, 1], {"top_p": 0.5000001}, [1 / 3, 1 / 3, 1 / 3, 0]),
        ([1, 2, 2, 1], {"top_p": 1e-30}, [0, 1, 0, 0]),
        ([1, 2, 2, 1], {"top_p": -1.0}, [0, 1, 0, 0]),
        ([1, 4, 2, 2], {"min_p": 0.5}, [0, 0.5, 0.25, 0.25]),
        ([1, 2, 2, 1], {"min_p": 1.0}, [0, 0.5, 0.5, 0]),
        ([1, 2, 2, 1], {"min_p": 1.5}, [0, 1, 0, 0]),
        ([4, 2, 1, 1], {"min_p": 0.5, "top_p": 0.6}, [2 / 3, 1 / 3, 0, 0]),  # min-p first would keep one.
        ([NAN, -5, 3, 1], {}, [0, 0, 0.75, 0.25]),
        ([INF, 3e38, INF, NAN], {}, [0.5, 0, 0.5, 0]),
        ([INF, 3e38, INF, INF], {"top_p": 0.6}, [0.5, 0, 0.5, 0]),
        ([2.0**127, 2.0**127, 0, 0], {}, [0.5, 0.5, 0, 0]),
        ([2.0**-149, 3 * 2.0**-149, 0, 0], {}, [0.25, 0.75, 0, 0]),
        ([0, -0.0, NAN, -INF], {}, [0, 0, 0, 0]),
    ],
)
def test_probabilities_at_the_edges(backend, top_k, probs, filters, expected):
    result = ks.filter_probs(backend.array([*probs, 0], np.float32), top_k, **filters)
    backend.assert_same(result, [*expected, 0])


@pytest.mark.parametrize("top_k", [0, 4], ids=["no k", "k"])
@pytest.mark.parametrize(
    ("logits", "filters", "expected"),
    [
        ([0, -500, NAN, -3e38], {}, [0, -500, -INF, -3e38]),
        ([-0.0, 0, -1, -1], {"temperature": 0.0}, [-0.0, -INF, -INF, -INF]),
        ([1, 2, 2, 0], {"temperature": 0.5, "top_p": 0.0}, [-INF, 4, -INF, -INF]),
        ([1, 2, 2, 0], {"min_p": 1.0}, [-INF, 2, 2, -INF]),
        ([0, -40, -50, -60], {"min_p": 1e-20}, [0, -40, -INF, -INF]),
        ([INF, 1, INF, NAN], {"temperature": INF}, [INF, -INF, INF, -INF]),
        ([1, 3, 2, 4], {"temperature": INF, "top_p": 0.5}, [-INF, 0, -INF, 0]),
        ([1e-9, 3e-9, 2e-9, 0], {"top_p": 0.5}, [-INF, 3e-9, 2e-9, -INF]),  # Their exponentials are all equal.
        ([NAN, -INF, NAN, -INF], {}, [-INF] * 4),
    ],
)
def test_logits_at_the_edges(backend, top_k, logits, filters, expected):
    result = ks.filter_logits(backend.array([*logits, -INF], np.float32), top_k, **filters)
    backend.assert_same(result, [*expected, -INF])


def test_every_float16_is_read_exactly(backend):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    backend.assert_same(ks.filter_logits(backend.array(halves)), halves.astype(np.float32))


def test_the_largest_vocabulary(backend):
    if backend.emulated:
        pytest.skip("too slow to emulate")
    vocab = 2**23
    rows = np.ones((2, vocab), bfloat16)
    rows[1, -1] = 200
    rows = backend.array(rows)
    kept = backend.numpy(ks.filter_logits(rows, top_p=0.75)) > -INF
    assert kept[0, : vocab * 3 // 4].all()
    assert kept.sum(1).tolist() == [vocab * 3 // 4, 1]
    first, second = backend.numpy(ks.sample_logits(rows, top_p=0.75, seed=1))
    assert (0 <= first < vocab * 3 // 4, second) == (True, vocab - 1)
