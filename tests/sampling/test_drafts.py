"""Speculative decoding."""

import numpy as np
import pytest

import keysift as ks
from tests.backends import bfloat16
from tests.sampling.oracle import distribution, edited, on_backend, packed, varied_batch, varied_edits
from tests.sampling.test_draws import assert_distributed


def requests(rng, count, drafts, vocab):
    """Returns logits whose positions are alike, so that penalties for drafts matter, and filters and edits for them."""
    rows, filters = varied_batch(rng, count, vocab, True, np.float32)
    logits = (rows[:, None] + 0.3 * rng.normal(size=(count, drafts + 1, vocab))).astype(bfloat16)
    edits = varied_edits(rng, rows) | {"allowed": rng.random(logits.shape) < 0.9}
    return logits, filters | {"offset": rng.integers(99, size=count)}, edits


def decode(on_cpu, logits, filters, edits):
    """Draws a token at each position in turn, and counts it."""
    counts, tokens = edits["penalties"].counts.copy(), []
    for step in range(logits.shape[1]):
        x = edited(
            logits[:, step], edits["allowed"][:, step], edits["bias"], edits["penalties"]._replace(counts=counts)
        )
        tokens.append(on_cpu(ks.sample_logits, x, seed=4, **filters | {"offset": filters["offset"] + step}))
        counts[np.arange(len(x)), tokens[-1]] += 1
    return np.stack(tokens, 1)


@pytest.mark.parametrize(("count", "vocab"), [(12, 2001), (100, 30)])
def test_without_a_distribution_the_text_is_that_of_plain_decoding(backend, on_cpu, rng, count, vocab):
    logits, filters, edits = requests(rng, count, 3, vocab)
    text = decode(on_cpu, logits, filters, edits)
    wrong_at = rng.integers(5, size=count)[:, None]
    wrong = np.where(
        rng.random((count, 1)) < 0.5, (text[:, :3] + 1) % vocab, rng.choice([-1, vocab, 2**40], (count, 1))
    )
    drafts = np.where(np.arange(3) == wrong_at, wrong, text[:, :3])
    text[np.logical_or.accumulate((text < 0) | (np.arange(4) > wrong_at), 1)] = -1
    given = on_backend(backend, filters | packed(edits))
    result = ks.verify_drafts(backend.array(logits), backend.array(drafts), seed=4, **given)
    backend.assert_same(result.tokens, text)
    backend.assert_same(result.lengths, (text >= 0).sum(1))

    owned = np.arange(4) < rng.integers(5, size=(count, 1))
    given |= on_backend(
        backend, {"allowed": packed(edits)["allowed"][owned], "row_ptr": np.append(0, owned.sum(1).cumsum())}
    )
    result = ks.verify_drafts(backend.array(logits[owned]), backend.array(drafts), seed=4, **given)
    backend.assert_same(result.tokens, np.where(owned, text, -1))


@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize(("count", "vocab"), [(12, 2001), (2, 40_001), (100, 30), (100, 3), (100, 990)])
def test_the_gpu_verifies_as_the_cpu_does(gpu_backend, on_cpu, rng, kind, count, vocab):
    logits, filters, edits = requests(rng, min(count, 12) if gpu_backend.emulated else count, 2, vocab)
    with np.errstate(all="ignore"):
        drafted = logits[:, :2].astype(np.float32) + rng.normal(size=(len(logits), 2, vocab)).astype(np.float32)
        drafted[0, 1] = -np.inf
        drafts = on_cpu(ks.sample_logits, drafted, 20, seed=1)
        drafted = np.exp(drafted) if kind == "probs" else drafted.astype(bfloat16)
    drafts[0, 1] = 3
    given = filters | {f"draft_{kind}": drafted} | (packed(edits) if kind == "probs" else {})
    result = ks.verify_drafts(
        gpu_backend.array(logits), gpu_backend.array(drafts), seed=4, **on_backend(gpu_backend, given)
    )
    for pair in zip(result, on_cpu(ks.verify_drafts, logits, drafts, seed=4, **given), strict=True):
        gpu_backend.assert_same(*pair)


@pytest.mark.parametrize("kind", ["probs", "logits", "none"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 4, "temperature": 0.7}, {"top_p": 0.8}], ids=str)
def test_the_text_follows_the_target_over_several_steps(backend, rng, kind, filters):
    """The models are Markov chains over five tokens, and the drafter shares the seed and the offsets."""
    if backend.emulated:
        pytest.skip("too slow to emulate; its bits are compared with the CPU's")
    count, every = 20_000, np.arange(20_000)
    target, drafter = rng.normal(size=(2, 5, 5)).astype(np.float32)
    text, lengths = np.zeros((count, 12), int), np.zeros(count, int)
    for _ in range(3):
        chain = [text[every, lengths]]
        for step in range(2):
            drawn = ks.sample_logits(backend.array(drafter[chain[-1]]), seed=6, offset=backend.array(lengths + step))
            chain.append(backend.numpy(drawn))
        chain = np.stack(chain, 1)
        drafted = {"logits": drafter, "probs": 3 * np.exp(drafter)}.get(kind)
        given = {"offset": lengths} | ({} if drafted is None else {f"draft_{kind}": drafted[chain[:, :2]]})
        result = ks.verify_drafts(
            backend.array(target[chain]), backend.array(chain[:, 1:]), seed=6, **filters, **on_backend(backend, given)
        )
        text[every[:, None], lengths[:, None] + np.arange(1, 4)] = backend.numpy(result.tokens)
        lengths = lengths + backend.numpy(result.lengths)
    step = np.array([distribution(row, True, **filters) for row in target])
    assert_distributed(text[:, 1:4] @ [25, 5, 1], np.einsum("a,ab,bc->abc", step[0], step, step).ravel())
    assert lengths.mean() > 3.3


def test_drafts_at_the_edges_of_their_distributions(backend):
    """A draft that q could not give is accepted, one that p cannot give is not, and then p alone replaces it."""
    logits = np.tile(np.float32([0, 0, -np.inf]), (4, 2, 1))
    logits[3, 1] = -np.inf
    drafted = backend.array(np.float32([[[0, 1, 0]], [[1, 1, 0]], [[0, 0, 0]], [[1, 1, 0]]]))
    result = ks.verify_drafts(backend.array(logits), [[0], [2], [1], [1]], draft_probs=drafted, seed=0)
    backend.assert_same(result.lengths, [2, 1, 2, 1])
    assert backend.numpy(result.tokens)[:, 0].tolist() in ([0, 0, 1, 1], [0, 1, 1, 1])


@pytest.mark.parametrize(("b", "n", "vocab"), [(0, 2, 5), (3, 0, 5), (3, 2, 0)])
def test_empty_chains(backend, b, n, vocab):
    logits = backend.array(np.ones((b, n + 1, vocab), np.float32))
    result = ks.verify_drafts(logits, backend.array(np.zeros((b, n), int)), 1, draft_logits=logits[:, :n], seed=0)
    backend.assert_same(result.tokens, np.full((b, n + 1), 0 if vocab else -1))
    backend.assert_same(result.lengths, np.full(b, 1 if vocab else 0))


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((2, 2, 5), {}, r"logits must have the shape \(2, 3, vocab\)"),
        ((2, 3, 5), {"draft_probs": np.ones((2, 3, 5))}, r"draft_probs must have the shape \(2, 2, 5\)"),
        ((2, 3, 5), {"draft_probs": [1.0], "draft_logits": [1.0]}, "pass one of them"),
        ((2, 3, 5), {"top_k": np.ones((2, 3), int)}, r"top_k .* \(2,\), one for each request"),
        ((6, 5), {"row_ptr": [0, 6]}, r"row_ptr must have the shape \(3,\)"),
        ((6, 5), {"row_ptr": [0, 4, 3]}, "row_ptr must never decrease"),
        ((6, 5), {"row_ptr": [0, 4, 7]}, "row_ptr must stay between 0 and"),
    ],
)
def test_bad_chains(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        ks.verify_drafts(np.ones(shape, np.float32), [[0, 1], [2, 3]], seed=0, **arguments)
