"""Every call that does not wait, for the tests of graphs and compilers, which compare with eager results."""

import dataclasses

import numpy as np

import keysift as ks
from keysift.backends import trees
from tests.backends import assert_same_bits


@dataclasses.dataclass
class Pair:
    near: object
    far: object


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def rows(rng, n):
    return np.sort(rng.integers(0, n, n // 8 + 1), kind="stable").astype(np.int32), floats(rng, n)


def groups(rng, n):
    return rng.integers(-1, 9, n).astype(np.int32), floats(rng, n)


def runs(rng, n):
    return np.sort(floats(rng, n)), np.sort(floats(rng, n // 2))


def logits(rng, n):
    batch = n // 50 + 2
    return floats(rng, batch, 333), rng.integers(0, 40, batch).astype(np.int32), rng.integers(0, 99, (), np.int32)


def pack_and_unpack(ids, x):
    words = ks.pack({"x": x, "ids": (ids, ids > 0)})
    return words, ks.unpack(words, {"x": x[0], "ids": (ids[0], False)})


def stage(rng, n):
    """Logits for two drafts a request, the drafts, counts, and a slot for each request."""
    batch = n // 100 + 2
    drafts, counts = rng.integers(0, 333, (batch, 2), np.int32), rng.integers(0, 9, (batch, 333), np.int32) // 7
    return floats(rng, batch, 3, 333), drafts, counts, rng.integers(-1, batch, batch, np.int32)


def sample_stage(x, ids, counts, slots):
    edits = {"bias": ks.Bias(ids, x[:, 0, :2]), "penalties": ks.Penalties(counts, None, 1.2, abs(x[:, 1, 0]))}
    return ks.sample_logits(x[:, 2], 20, seed=ids[:, 0], allowed=x[:, 1] > -1, slots=slots, top_logprobs=3, **edits)


def verify(x, drafts, _, steps):
    return ks.verify_drafts(x, drafts, 0, 0.9, draft_logits=2 * x[:, :2], seed=7, offset=steps)


FUNCTIONS = {
    "merge": (ks.merge, runs),
    "merge_keys": (lambda a, b: ks.merge(-a, -b, descending=True, return_index=False), runs),
    "merge_by_key": (lambda a, b: ks.merge_by_key(a, {"x": (a > 0, 2 * a)}, b, {"x": (b > 0, 2 * b)}), runs),
    "pack": (pack_and_unpack, groups),
    "segment_topk": (lambda row_ptr, scores: ks.segment_topk(row_ptr, scores, 3), rows),
    "segment_topk_mask": (lambda row_ptr, scores: ks.segment_topk_mask(row_ptr, scores, row_ptr[1:] % 4), rows),
    "group_topk": (lambda ids, scores: ks.group_topk(ids, scores, 2, 9, largest=False), groups),
    "group_topk_mask": (lambda ids, scores: ks.group_topk_mask(ids, scores, 2, 9), groups),
    "topk": (lambda scores: ks.topk(scores, 5), lambda rng, n: [floats(rng, 3, n)]),
    "topk_options": (
        lambda scores, ends: ks.topk(scores[:, 1:], 5, dim=1, sorted=False, lengths=ends, index_dtype="int32"),
        lambda rng, n: [floats(rng, 3, n + 1, 2), rng.integers(0, n, (3, 2), np.int32)],
    ),
    "segment_topk_rows": (lambda row_ptr, scores: ks.segment_topk(row_ptr, scores, 3, rows=row_ptr % 2 - 1), rows),
    "segment_sample": (lambda row_ptr, _: ks.segment_sample(row_ptr, 3, seed=7, offset=row_ptr[1:]), rows),
    "segment_sample_weights": (lambda row_ptr, x: ks.segment_sample(row_ptr, 4, weights=x, seed=row_ptr[1:]), rows),
    "sample": (lambda x, k, step: ks.sample(abs(x), k, 0.9, seed=7, offset=step), logits),
    "sample_logits": (lambda x, k, step: ks.sample_logits(x, 20, seed=k, offset=step, logprobs="raw"), logits),
    "filter_probs": (lambda x, k, _: ks.filter_probs(abs(x), k, min_p=0.1), logits),
    "filter_logits": (lambda x, k, _: ks.filter_logits(x[:, :300], k, 0.8, temperature=0.7), logits),
    "sample_stage": (sample_stage, stage),
    "verify_drafts": (verify, stage),
}


def batch(rng, n):
    """Keys, values and a mask. The values are whole numbers, so that their sums are exact."""
    return rng.integers(0, 3 * n, n).astype(np.int32), rng.integers(-99, 99, n).astype(np.float32), rng.random(n) < 0.8


def map_step(m, keys, values, mask):
    before = m.get(keys)
    won = m.insert(keys, values, reduce="min", mask=mask, return_won=True)
    m.insert(keys + 1, 1, reduce="sum")
    m.erase(keys * 2, mask=mask)
    return before, won, m.find(keys), m.contains(keys + 1), m.get(keys * 2, default=0.5), m.size, m.overflowed


def indexer_step(ix, keys, values, mask):
    before = ix.lookup(keys)
    ids, new = ix.insert(keys, mask=mask, return_new=True)
    ix.insert(keys + 1)
    return before, ids, new, ix.decode(ids), ix.lookup(keys + 1), ix.size, ix.overflowed


def evicting_step(ix, keys, values, mask):
    ids, new, evicted = ix.insert(keys, mask=mask, return_new=True, return_evicted=True)
    before = ix.usage(ids)
    ix.halve_uses()
    again = ix.insert(keys + 1, now=ix.clock + 2, return_evicted=True)
    return ids, new, evicted, before, again, ix.insert(keys * 2, now=3), ix.usage(ids), ix.clock, ix.overflowed


def queue_step(q, keys, values, mask):
    q.push(values, {"id": keys}, mask=mask)
    return q.peek(3), q.pop(20), q.pop(5, limit=values[0]), q.pop(2, limit=-50), q.size, q.overflowed


CONTAINERS = {
    "HashMap": (map_step, {"key_dtype": "int32", "value_dtype": "float32", "value_shape": ()}),
    "Indexer": (indexer_step, {"key_dtype": "int32"}),
    "PriorityQueue": (queue_step, {"key_dtype": "float32", "value_like": {"id": np.int32(0)}}),
}


def new_container(name, backend, capacity=300, grow=False):
    """Settled in the backend's library, and empty."""
    step, options = CONTAINERS[name]
    container = getattr(ks, name)(capacity, device=backend.device, grow=grow, **options)
    step(container, *map(backend.array, batch(np.random.default_rng(1), 4)))
    container.clear()
    return container


def assert_same_trees(backend, result, expected):
    (leaves, structure), (expected_leaves, expected_structure) = trees.flatten(result), trees.flatten(expected)
    assert structure == expected_structure
    for leaf, expected_leaf in zip(leaves, expected_leaves, strict=True):
        assert_same_bits(backend.numpy(leaf), backend.numpy(expected_leaf))
