"""A server's whole stage: masks, bias, penalties, slots and top logprobs."""

import numpy as np
import pytest
from scipy import special

import keysift as ks
from tests.backends import bfloat16
from tests.sampling.oracle import (
    assert_filters_agree,
    edited,
    on_backend,
    packed,
    varied_batch,
    varied_edits,
)

INF = np.inf


def assert_all_same(backend, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        backend.assert_same(result, wanted)


@pytest.mark.parametrize(
    ("count", "vocab", "dtype", "count_dtype", "biases", "form"),
    [
        (30, 3001, bfloat16, np.int32, 12, packed),
        (4, 50_257, bfloat16, np.int32, 600, packed),
        (20, 2048, np.float32, np.uint8, 300, dict),
        (300, 37, bfloat16, np.int32, 5, packed),
        (300, 3, np.float32, np.int32, 74, packed),
        (300, 875, bfloat16, np.int32, 85, packed),
    ],
)
def test_an_edited_call_is_the_plain_call_on_edited_rows(
    backend, on_cpu, rng, count, vocab, dtype, count_dtype, biases, form
):
    rows, filters = varied_batch(rng, count, vocab, True, dtype)
    edits = varied_edits(rng, rows, biases, count_dtype)
    x, rows, given = edited(rows, **edits), backend.array(rows), on_backend(backend, filters | form(edits))
    backend.assert_same(ks.filter_logits(rows, **given), on_cpu(ks.filter_logits, x, **filters))
    expected = on_cpu(ks.sample_logits, x, seed=3, logprobs="filtered", **filters)
    backend.assert_same(ks.sample_logits(rows, seed=3, **given), expected[0])
    assert_all_same(backend, ks.sample_logits(rows, seed=3, logprobs="filtered", **given), expected)


def expected_scores(x, tokens, count):
    """Returns the logprobs, ranks and top tokens of rows of logits, by a stable sort."""
    x = np.where(np.isnan(x), -INF, x).astype(np.float64)
    drawn = np.take_along_axis(x, tokens[:, None], 1)
    ranks = np.where(tokens < 0, 0, (x >= drawn).sum(1))
    x = np.where((x == INF).any(1, keepdims=True), np.where(x == INF, 0, -INF), x)
    best = np.argsort(-np.pad(x, [(0, 0), (0, count)], constant_values=-INF), 1, kind="stable")[:, :count]
    with np.errstate(all="ignore"):
        logprobs = np.pad(
            np.nan_to_num(special.log_softmax(x, 1), nan=-INF, neginf=-INF),
            [(0, 0), (0, count + 1)],
            constant_values=-INF,
        )
    top = np.take_along_axis(logprobs, best, 1)
    return np.take_along_axis(logprobs, tokens[:, None], 1)[:, 0], ranks, np.where(top > -INF, best, -1), top


@pytest.mark.parametrize("kind", ["raw", "filtered"])
@pytest.mark.parametrize(
    ("count", "vocab", "top"),
    [(20, 3001, 20), (10, 3001, 1024), (10, 3001, 0), (3, 40_000, 5), (300, 9, 12), (300, 279, 0), (300, 990, 32)],
)
def test_top_logprobs(backend, on_cpu, rng, kind, count, vocab, top):
    count = min(count, 20) if backend.emulated else count
    rows, filters = varied_batch(rng, count, vocab, True, bfloat16)
    edits = varied_edits(rng, rows, 3)
    edits["allowed"][0] = False
    arguments = {"seed": 8, "logprobs": kind, "top_logprobs": top}
    result = ks.sample_logits(backend.array(rows), **arguments, **on_backend(backend, filters | packed(edits)))
    assert_all_same(backend, result, on_cpu(ks.sample_logits, rows, **arguments, **filters, **edits))
    tokens, logprobs, ranks, top_tokens, top_logprobs = map(backend.numpy, result)
    x = edited(rows, **edits)
    np.testing.assert_array_equal(tokens, on_cpu(ks.sample_logits, x, seed=8, **filters))
    if kind == "raw":
        x = edited(rows, edits["allowed"])
    else:
        temperature = np.where(filters["temperature"] > 0, filters["temperature"], 1)[:, None].astype(np.float64)
        x = np.where(on_cpu(ks.filter_logits, x, **filters) > -INF, x / temperature, -INF)
    expected = expected_scores(x, tokens, top)
    np.testing.assert_allclose(logprobs, expected[0], rtol=2e-7, atol=5e-7)
    np.testing.assert_array_equal(ranks, expected[1])
    np.testing.assert_array_equal(top_tokens, expected[2])
    np.testing.assert_allclose(top_logprobs, expected[3], rtol=2e-7, atol=5e-7)
    if top == 0:
        pair = ks.sample_logits(
            backend.array(rows), seed=8, logprobs=kind, **on_backend(backend, filters | packed(edits))
        )
        assert_all_same(backend, pair, (tokens, logprobs))


@pytest.mark.parametrize("vocab", [40, 2000])
def test_slots_and_shared_sets(backend, on_cpu, rng, vocab):
    table_rows, filters = varied_batch(rng, 6, vocab, True, bfloat16)
    tables = filters | varied_edits(rng, table_rows) | {"seed": np.arange(6) + 9}
    slots, sets = np.array([5, 0, 0, 6, -1, 2, 2**40, 3, 1, 4] * 2), np.array([-1, 0, 5, 1, 1, 6, 2, -2, 3, 4] * 2)
    rows, offsets = table_rows[slots % 6], np.arange(20)
    given = on_backend(backend, packed(tables) | {"slots": slots, "allowed_rows": sets, "offset": offsets})
    result = ks.sample_logits(backend.array(rows), top_logprobs=3, **given)
    picked = {
        name: type(table)(*[part[slots % 6] for part in table]) if isinstance(table, tuple) else table[slots % 6]
        for name, table in tables.items()
    }
    picked["allowed"] = np.where((sets >= 0)[:, None], tables["allowed"][sets % 6], True)
    picked["allowed"] &= ((slots >= 0) & (slots < 6) & (sets >= -1) & (sets < 6))[:, None]
    assert_all_same(backend, result, on_cpu(ks.sample_logits, rows, top_logprobs=3, offset=offsets, **picked))
    assert (backend.numpy(result.tokens)[[3, 4, 5, 6, 7]] == -1).all()


@pytest.mark.parametrize("over", ["top_k", "top_k_and_min_p", "all"])
@pytest.mark.parametrize(("count", "vocab"), [(30, 3001), (300, 60)])
def test_the_mass_that_top_p_is_a_share_of(backend, on_cpu, rng, over, count, vocab):
    rows, filters = varied_batch(rng, count, vocab, True, np.float32)
    kept = assert_filters_agree(backend, rows, True, top_p_over=over, **filters)
    tokens = ks.sample_logits(backend.array(rows), seed=1, top_p_over=over, **on_backend(backend, filters))
    backend.assert_same(tokens, on_cpu(ks.sample_logits, rows, seed=1, top_p_over=over, **filters))
    assert (kept[np.arange(count), backend.numpy(tokens)] | ~kept.any(1)).all()
