"""Top-k by a stable sort of each row, and comparisons with it."""

import itertools

import numpy as np

import keysift as ks
from tests.backends import FLOATS, ranks


def winners(members, scores, k, largest):
    """For each row, given as its positions in `scores`, the best `k` (or `k[row]`) of them."""
    order = -ranks(scores) if largest else ranks(scores)
    each_k = k if isinstance(k, np.ndarray) else [k] * len(members)
    return [row[np.argsort(order[row], kind="stable")[: max(k, 0)]] for row, k in zip(members, each_k, strict=True)]


def expected_topk(members, scores, k, largest=True, in_order=True):
    if scores.ndim == 2:
        of_heads = [expected_topk(members, head, k, largest, in_order) for head in scores.T]
        return tuple(np.stack(arrays, -1) for arrays in zip(*of_heads, strict=True))
    low, high = (
        (-np.inf, np.inf) if scores.dtype in FLOATS else (np.iinfo(scores.dtype).min, np.iinfo(scores.dtype).max)
    )
    values = np.full((len(members), k), low if largest else high, scores.dtype)
    indices = np.full((len(members), k), -1)
    for row, best in enumerate(winners(members, scores, k, largest)):
        listed = best if in_order else np.sort(best)
        values[row, : best.size], indices[row, : best.size] = scores[listed], listed
    return values, indices


def expected_mask(members, scores, k, largest=True):
    if scores.ndim == 2:
        return np.stack([expected_mask(members, head, k, largest) for head in scores.T], -1)
    mask = np.zeros(scores.shape, bool)
    for best in winners(members, scores, k, largest):
        mask[best] = True
    return mask


def row_ptr_of(lengths, start=0):
    return np.cumsum([start, *lengths])


def segments(row_ptr):
    return [np.arange(begin, end) for begin, end in itertools.pairwise(row_ptr)]


def members_of(groups, num_groups):
    order = np.argsort(groups, kind="stable")
    return [order[row] for row in segments(np.searchsorted(groups[order], np.arange(num_groups + 1)))]


def assert_topk(backend, result, expected):
    backend.assert_same(result.indices, expected[1])
    backend.assert_same(result.values, expected[0])


def check_segments(backend, row_ptr, scores, k, largest=True):
    result = ks.segment_topk(backend.array(row_ptr), backend.array(scores), k, largest=largest)
    assert_topk(backend, result, expected_topk(segments(row_ptr), scores, k, largest))


def check_segment_mask(backend, row_ptr, scores, k, largest=True):
    given = backend.array(k) if isinstance(k, np.ndarray) else k
    mask = ks.segment_topk_mask(backend.array(row_ptr), backend.array(scores), given, largest=largest)
    backend.assert_same(mask, expected_mask(segments(row_ptr), scores, k, largest))


def expected_dense(scores, k, largest=True, in_order=True, lengths=None):
    members = segments(row_ptr := np.arange(np.prod(scores.shape[:-1], dtype=int) + 1) * scores.shape[-1])
    if lengths is not None:
        members = [row[: max(length, 0)] for row, length in zip(members, lengths.ravel(), strict=True)]
    values, indices = expected_topk(members, scores.reshape(-1), k, largest, in_order)
    shape = (*scores.shape[:-1], k)
    return values.reshape(shape), np.where(indices < 0, -1, indices - row_ptr[:-1, None]).reshape(shape)


def check_dense(backend, scores, k, largest=True, in_order=True, lengths=None):
    given = None if lengths is None else backend.array(lengths)
    result = ks.topk(backend.array(scores), k, largest=largest, sorted=in_order, lengths=given)
    assert_topk(backend, result, expected_dense(scores, k, largest, in_order, lengths))
