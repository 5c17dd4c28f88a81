"""The kernels for special cases give the bits of the CPU."""

import numpy as np
import pytest

import keysift as ks
from keysift.sampling import tuning
from keysift.sampling.cuda import planner
from tests.backends import bfloat16
from tests.sampling.oracle import on_backend, varied_batch
from tests.sampling.test_stage import assert_all_same


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("items", [3, 31])
@pytest.mark.parametrize("vocab", [1, 4, 18, 32, 33, 100, 362, 990, 2049, 8192])
def test_short_rows_give_the_bits_of_the_cpu(gpu_backend, on_cpu, rng, monkeypatch, vocab, items, filtered):
    monkeypatch.setattr(tuning, "MIN_SHORT_ITEMS", items)
    monkeypatch.setattr(tuning, "FEW_ROWS_PER_MULTIPROCESSOR", 0)
    count = items + (10 if gpu_backend.emulated else 400)  # Plans are cached by shape.
    if gpu_backend.emulated and vocab > 1000:
        count = 5
    for logits, dtype in (True, bfloat16), (False, np.float32):
        rows, filters = varied_batch(rng, count, vocab, logits, dtype)
        filters = {name: value for name, value in filters.items() if filtered or name == "temperature"}
        calls = [(ks.sample_logits, {"seed": 1, "logprobs": kind}) for kind in ("raw", "filtered")]
        for function, more in calls if logits else [(ks.sample, {"seed": 1}), (ks.filter_probs, {})]:
            expected = on_cpu(function, rows, **filters, **more)
            actual = function(gpu_backend.array(rows), **on_backend(gpu_backend, filters), **more)
            assert_all_same(gpu_backend, *((actual, expected) if logits else ([actual], [expected])))


SCALED_SHAPES = [(300, 1, np.float32), (300, 5, bfloat16), (300, 8, np.float32), (300, 35, np.float16)]
SCALED_SHAPES += [(70, 8193, np.float32), (12, 40_001, bfloat16), (7, 131_075, np.float32)]


@pytest.mark.parametrize(("count", "vocab", "dtype"), SCALED_SHAPES)
def test_rows_that_are_only_divided(gpu_backend, on_cpu, rng, count, vocab, dtype):
    rows, filters = varied_batch(rng, count, vocab, True, dtype)
    temperature = filters["temperature"]
    rows[0], rows[1], rows[2:4, [vocab // 2, -1]], rows[4, ::7], rows[5] = np.nan, -np.inf, np.inf, np.nan, 3
    temperature[:6] = 0, 0, 0, 0.5, 0.5, 0
    gpu_backend.assert_same(
        ks.filter_logits(gpu_backend.array(rows), temperature=gpu_backend.array(temperature)),
        on_cpu(ks.filter_logits, rows, temperature=temperature),
    )


@pytest.mark.parametrize(("count", "vocab", "dtype"), SCALED_SHAPES)
def test_rows_that_are_only_normalized(gpu_backend, on_cpu, rng, monkeypatch, count, vocab, dtype):
    monkeypatch.setattr(tuning, "TILED_SHARE", 0)
    rows, _ = varied_batch(rng, count, vocab, False, dtype)
    rows[0], rows[1], rows[2, [vocab // 2, -1]], rows[3, ::7], rows[4, ::3], rows[5] = np.nan, 0, np.inf, np.nan, -1, 3
    gpu_backend.assert_same(ks.filter_probs(gpu_backend.array(rows)), on_cpu(ks.filter_probs, rows))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("vocab", [33, 41, 47, 93, 187])
def test_few_lanes_read_rows_of_any_alignment(gpu_backend, on_cpu, rng, monkeypatch, vocab, dtype):
    monkeypatch.setattr(tuning, "SHORT_THREADS_PER_MULTIPROCESSOR", 0)
    rows, filters = varied_batch(rng, 77, vocab, True, dtype)
    rows[:16] = np.where(np.arange(vocab) == np.arange(-8, 8)[:, None] % vocab, 0, -np.inf)
    given = {"temperature": filters["temperature"], "seed": 1}
    tokens = ks.sample_logits(gpu_backend.array(rows), **on_backend(gpu_backend, given))
    gpu_backend.assert_same(tokens, on_cpu(ks.sample_logits, rows, **given))
    gpu_backend.assert_same(tokens[:16], np.arange(-8, 8) % vocab)


@pytest.mark.parametrize("top_k", [0, 1, 50, 1024, 1025, 2999, 3000])
def test_one_top_k_for_all_rows_equals_one_for_each(gpu_backend, on_cpu, rng, top_k):
    rows, filters = varied_batch(rng, 20, 3000, True, np.float32)
    filters["temperature"][:10], filters["top_p"][10] = 0, 0
    if not top_k:
        del filters["min_p"]
    for function, more in (ks.sample_logits, {"seed": 1, "logprobs": "filtered"}), (ks.filter_logits, {}):
        expected = on_cpu(function, rows, **filters | {"top_k": np.full(20, top_k)}, **more)
        actual = function(gpu_backend.array(rows), **on_backend(gpu_backend, filters) | {"top_k": top_k}, **more)
        assert_all_same(gpu_backend, *((actual, expected) if more else ([actual], [expected])))


CLUSTERED_SHAPES = pytest.mark.parametrize(
    ("vocab", "dtype", "cluster"),
    [
        (8193, np.float32, 1),
        (40_001, np.float32, 1),
        (20_002, bfloat16, 2),
        (33_003, np.float32, 4),
        (300_001, np.float32, 8),
        (70_001, np.float32, 16),
    ],
)


@pytest.mark.parametrize("has_top_p", [False, True])
@CLUSTERED_SHAPES
def test_estimated_masses_give_the_tokens_of_exact_ones(
    gpu_backend, on_cpu, rng, monkeypatch, vocab, dtype, cluster, has_top_p
):
    monkeypatch.setattr(planner, "_cluster_size", lambda gpu, *_: cluster if gpu.arch >= 90 else 1)
    count = (16 if vocab < 10**5 else 8) if gpu_backend.emulated else 160
    rows, filters = varied_batch(rng, count, vocab, False, np.float32)
    # In these, much of the mass is in tokens that are lighter than the margin, or the scale is at an end of its range.
    rows[0::8] = np.where(rng.random(vocab) < 1 / vocab, 1, rng.random(vocab) / 2**25)
    rows[0::8, -1] = 1
    rows[1::16], rows[9::16] = 3e38 * rng.random(vocab), 1e-42 * rng.normal(size=vocab)
    rows[2], rows[4], rows[6] = -1, 0.25, np.where(np.arange(vocab) % 4001 < 7, 0.5, 1e-7)
    given = {"seed": 1} | ({"top_p": np.where(np.arange(count) == 3, 0, filters["top_p"])} if has_top_p else {})
    rows = rows.astype(dtype)
    gpu_backend.assert_same(
        ks.sample(gpu_backend.array(rows), **on_backend(gpu_backend, given)), on_cpu(ks.sample, rows, **given)
    )


@pytest.mark.parametrize("has_top_p", [False, True])
@CLUSTERED_SHAPES
def test_estimated_masses_of_logits_give_the_tokens_of_exact_ones(
    gpu_backend, on_cpu, rng, monkeypatch, vocab, dtype, cluster, has_top_p
):
    monkeypatch.setattr(planner, "_cluster_size", lambda gpu, *_: cluster if gpu.arch >= 90 else 1)
    count = 20 if gpu_backend.emulated else 160
    rows, filters = varied_batch(rng, count, vocab, True, np.float32)
    temperature, noise = filters["temperature"], rng.normal(size=vocab)
    hard = [
        (np.linspace(-2000, 0, vocab), 1),  # Every batch raises the largest value so far.
        (1e-42 * noise, 1e-42),
        (3e38 * np.tanh(noise), 1e36),
        (np.where(noise > 3, np.inf, noise), 1),
        (np.where(noise > 3, np.inf, noise), 0),
        (np.where(noise > 3, noise, np.nan), np.inf),
        (np.where(noise > 3, np.finfo(np.float32).min, -np.inf), 1),
        (np.where(noise > 3, 0.0, -0.0), 0),
        (np.where(np.arange(vocab) < vocab - 1, noise, 9), 0),
        (-np.inf, 1),
        (np.nan, 0),
        (1000 + 4 * noise, 1),
    ]
    for at, (row, of_row) in enumerate(hard):
        rows[at], temperature[at] = row, of_row
    given = {"seed": 1, "temperature": temperature}
    given |= {"top_p": np.where(np.arange(count) == 13, 0, filters["top_p"])} if has_top_p else {}
    rows = rows.astype(dtype)
    actual = ks.sample_logits(gpu_backend.array(rows), **on_backend(gpu_backend, given))
    gpu_backend.assert_same(actual, on_cpu(ks.sample_logits, rows, **given))


@pytest.mark.parametrize("spread", [0.1, 2, 4])
def test_many_draws_from_estimates_equal_those_of_the_general_kernel(gpu_backend, rng, spread):
    """A margin that is too narrow would change one of the draws that fall close to a boundary."""
    count, offsets = (8, 1) if gpu_backend.emulated else (2000, 50)
    rows = gpu_backend.array(np.tile(spread * rng.standard_normal(9000, np.float32), (count, 1)))
    for offset in range(offsets):
        given = {"temperature": 0.9, "seed": 3, "offset": offset}
        expected = ks.sample_logits(rows, gpu_backend.array(np.zeros(count, np.int32)), **given)
        gpu_backend.assert_same(ks.sample_logits(rows, **given), gpu_backend.numpy(expected))


def test_draws_beside_a_boundary_start_again(gpu_backend, on_cpu, rng):
    """A tenth of the mass is in tokens so light that no estimate can tell them apart."""
    row = (rng.random(400_000) / 2**21).astype(np.float32)
    row[1234] = 1
    rows = np.broadcast_to(row, (12 if gpu_backend.emulated else 100, len(row)))
    expected = on_cpu(ks.sample, rows, seed=2)
    assert (expected != 1234).any()
    gpu_backend.assert_same(ks.sample(gpu_backend.array(rows), seed=2), expected)
