"""Which token is drawn: its distribution, its logprob, and what it may not depend on."""

import numpy as np
import pytest
from scipy import special, stats

import keysift as ks
from keysift.cpu import pool
from keysift.sampling.cuda import planner
from tests.backends import bfloat16
from tests.sampling.oracle import assert_filters_agree, distribution, on_backend, varied_batch

INF, NAN = np.inf, np.nan


def assert_distributed(tokens, shares):
    """Chi-square, with the tokens pooled by rank into at most 40 classes of like mass."""
    assert (shares[tokens] > 0).all()
    order = np.argsort(-shares, kind="stable")
    classes = np.empty(len(shares), int)
    classes[order] = np.minimum(40 * (np.cumsum(shares[order]) - shares[order]), 39)
    expected = np.bincount(classes, shares, 40) * len(tokens)
    observed = np.bincount(classes[tokens], minlength=40)
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


FILTERS = [
    {},
    {"top_k": 20},
    {"top_k": 700, "top_p": 0.9},
    {"top_k": 1100, "top_p": 0.7, "min_p": 0.001},
    {"top_p": 0.95},
    {"top_p": 0.3},
    {"min_p": 0.05},
    {"top_p": 0.8, "min_p": 0.02},
]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("kind", ["probs", "tied logits", "flat logits"])
def test_distribution(backend, rng, kind, filters):
    if backend.emulated:
        pytest.skip("too slow to emulate; its bits are compared with the CPU's")
    normal, logits = rng.normal(size=1301), kind != "probs"
    row = {"probs": np.exp(1.5 * normal), "tied logits": np.round(normal), "flat logits": 0 * normal}[kind]
    row = row.astype(np.float16)
    filters = {**filters, "temperature": 0.8} if logits else filters
    rows, draw = backend.array(np.tile(row, (2000, 1))), ks.sample_logits if logits else ks.sample
    tokens = np.concatenate([backend.numpy(draw(rows, seed=5, offset=step, **filters)) for step in range(5)])
    assert_distributed(tokens, distribution(row, logits, **filters))


@pytest.mark.parametrize("varying", ["seed", "offset"])
def test_neighbouring_seeds_and_offsets_draw_evenly(backend, varying):
    count = 300 if backend.emulated else 20_000
    stream = {"seed": np.full(count, 3), "offset": 0, varying: np.arange(count)}
    tokens = ks.sample(backend.array(np.ones((count, 40), np.float32)), **on_backend(backend, stream))
    assert_distributed(backend.numpy(tokens), np.full(40, 1 / 40))


@pytest.mark.parametrize("logits", [False, True], ids=["probs", "logits"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16], ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize(("count", "vocab"), [(30, 5), (300, 3001), (100, 32_000), (20, 50_257), (3, 300_001)])
def test_the_gpu_gives_the_bits_of_the_cpu(gpu_backend, on_cpu, logits, dtype, count, vocab):
    if gpu_backend.emulated:
        count = min(count, 30 if vocab < 10_000 else 2)
    rng = np.random.default_rng([vocab, logits, np.dtype(dtype).num])
    rows, filters = varied_batch(rng, count, vocab, logits, dtype)
    stream = {"seed": 2**64 - 5, "offset": rng.integers(2**63, size=count)}
    if logits:
        calls = [(ks.sample_logits, {**stream, "logprobs": kind}) for kind in (None, "raw", "filtered")]
    else:
        calls = [(ks.sample, stream)]
    for function, more in [*calls, (ks.filter_logits if logits else ks.filter_probs, {})]:
        expected = on_cpu(function, rows, **filters, **more)
        actual = function(gpu_backend.array(rows), **on_backend(gpu_backend, filters | more))
        for pair in zip(actual, expected, strict=True) if more.get("logprobs") else [(actual, expected)]:
            gpu_backend.assert_same(*pair)


@pytest.mark.parametrize("cluster", [1, pytest.param(2, marks=pytest.mark.smoke), 4, 8])
def test_any_number_of_blocks_may_share_a_row(gpu_backend, on_cpu, rng, monkeypatch, cluster):
    monkeypatch.setattr(planner, "_cluster_size", lambda gpu, *_: cluster if gpu.arch >= 90 else 1)
    # Plans are cached by shape, so each size of cluster gets its own.
    rows, filters = varied_batch(rng, 12 if gpu_backend.emulated else 120, 20_001 + cluster, True, np.float32)
    arguments = on_backend(gpu_backend, filters)
    results = ks.sample_logits(gpu_backend.array(rows), seed=1, logprobs="filtered", **arguments)
    for pair in zip(results, on_cpu(ks.sample_logits, rows, seed=1, logprobs="filtered", **filters), strict=True):
        gpu_backend.assert_same(*pair)
    expected = on_cpu(ks.filter_logits, rows, **filters)
    gpu_backend.assert_same(ks.filter_logits(gpu_backend.array(rows), **arguments), expected)


@pytest.mark.parametrize("vocab", [1500, 128_256, 262_144])
def test_a_seeded_row_gives_one_token_in_any_batch(backend, rng, vocab):
    if backend.emulated and vocab > 1500:
        pytest.skip("too slow to emulate")
    rows, filters = varied_batch(rng, 20, vocab, True, bfloat16)
    filters |= {"seed": rng.integers(2**62, size=20), "offset": rng.integers(100, size=20)}

    def draw(picks):
        chosen = {name: value[picks] for name, value in filters.items()}
        return backend.numpy(ks.sample_logits(backend.array(rows[picks]), **on_backend(backend, chosen)))

    alone = np.array([draw(number) for number in range(20)])
    for batch in (20, 40, 100, 300) if backend.name == "cuda" else (25,):
        picks = rng.integers(20, size=batch)
        np.testing.assert_array_equal(draw(picks), alone[picks])


def test_threads_and_storage_types_change_nothing(backend, rng, monkeypatch):
    rows, filters = varied_batch(rng, 13, 3001, True, bfloat16)
    filters = on_backend(backend, filters)
    expected = backend.numpy(ks.sample_logits(backend.array(rows), seed=1, **filters))
    monkeypatch.setattr(pool, "parts_for", lambda work, grain: 5)
    for dtype in (bfloat16, np.float32, np.float64):
        backend.assert_same(ks.sample_logits(backend.array(rows.astype(dtype)), seed=1, **filters), expected)


def test_each_row_uses_its_own_seed(backend):
    rows = backend.array(np.ones((3, 4000), np.float32))
    first, second, third = backend.numpy(ks.sample(rows, seed=[5, 6, 5]))
    assert first == third != second
    assert [first, second] == [backend.numpy(ks.sample(rows[0], seed=seed)) for seed in (5, 6)]
    assert len(set(backend.numpy(ks.sample(rows, seed=5)))) == 3


def test_logprobs(backend, rng):
    rows, filters = varied_batch(rng, 40, 2500, True, np.float32)
    kept = assert_filters_agree(backend, rows, True, **filters)
    plain, (raw_tokens, raw), (tokens, filtered) = (
        ks.sample_logits(backend.array(rows), seed=2, logprobs=kind, **on_backend(backend, filters))
        for kind in (None, "raw", "filtered")
    )
    plain = backend.numpy(plain)
    backend.assert_same(raw_tokens, plain)
    backend.assert_same(tokens, plain)
    assert kept[np.arange(40), plain].all()
    rows = np.where(np.isnan(rows), -INF, rows).astype(np.float64)
    rows = np.where((rows == INF).any(1, keepdims=True), np.where(rows == INF, 0, -INF), rows)
    scaled = np.where(kept, rows, -INF) / np.where(filters["temperature"] > 0, filters["temperature"], 1)[:, None]
    for result, logits in ((raw, rows), (filtered, scaled)):
        expected = special.log_softmax(logits, axis=1)[np.arange(40), plain]
        np.testing.assert_allclose(backend.numpy(result), expected, rtol=2e-7, atol=5e-7)


@pytest.mark.parametrize("vocab", [3, 70_000])
@pytest.mark.parametrize("top_k", [0, 1, 2000])
def test_a_bad_row_harms_no_other(backend, vocab, top_k):
    rows = np.full((3, vocab), -INF, np.float32)
    rows[0, :3], rows[1], rows[2, :3] = [0, 99, 0], NAN, [99, 0, 0]
    rows = backend.array(rows)
    backend.assert_same(ks.sample_logits(rows, top_k, seed=0), [1, -1, 0])
    backend.assert_same(ks.sample(rows, top_k, 0.9, seed=0, default=7), [1, 7, 0])
    for kind in ("raw", "filtered"):
        assert backend.numpy(ks.sample_logits(rows, top_k, seed=0, logprobs=kind)[1]).tolist() == [0, -INF, 0]


@pytest.mark.parametrize("top_k", [1000, 1001, 2**30, 2**31 - 1, 2**32 + 1, 2**70])
def test_a_huge_k_stays_in_range(backend, top_k):
    rows = np.full((8, 1001), -INF, np.float32)
    rows[:, 777] = -3
    backend.assert_same(ks.sample_logits(backend.array(rows), top_k, 0.99, seed=0), [777] * 8)


def test_a_masked_row_draws_its_two_tokens(backend):
    row = np.full(50_000, -INF, bfloat16)
    row[[12, 49_999]] = 1, 0
    rows = backend.array(np.tile(row, (4 if backend.emulated else 200, 1)))
    tokens = [ks.sample_logits(rows, 40, seed=0, offset=step) for step in range(2 if backend.emulated else 10)]
    shares = np.zeros(50_000)
    shares[[12, 49_999]] = special.softmax([1.0, 0.0])
    assert_distributed(np.concatenate([backend.numpy(part) for part in tokens]), shares)
