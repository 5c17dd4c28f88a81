"""Small jobs with known answers, which `python -m keysift` runs to check a device and to fill the kernel cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

import keysift as ks

Make: TypeAlias = Callable[[Any, str], Any]
"""`make(values, dtype)` gives an array of one library on one device."""


class WrongAnswer(Exception):
    pass


def _expect(result: Any, expected: Any) -> None:
    if result.tolist() != expected:
        raise WrongAnswer(f"expected {str(expected)[:60]}, got {str(result.tolist())[:60]}")


def check_hashing(make: Make, key: str = "int32", value: str = "float32") -> None:
    keys, table = make([70, 10, 70, -1], key), ks.HashMap()
    table.insert(keys, make([1, 2, 3, 4], value))
    _expect(table.get(keys), [3, 2, 3, 4])
    indexer = ks.Indexer()
    _expect(indexer.insert(keys), [0, 1, 0, 2])
    _expect(indexer.lookup(keys + 60), [-1, 0, -1, -1])


def check_eviction(make: Make, key: str = "int32") -> None:
    cache = ks.Indexer(2, evict="lru")
    for keys, ids in ([70, 10], [0, 1]), ([70], [0]), ([40], [1]):
        _expect(cache.insert(make(keys, key)), ids)


def check_merge(make: Make, key: str = "float32") -> None:
    a, b = make([1, 4, 4], key), make([2, 4], key)
    _expect(ks.merge(a, b).index, [0, 3, 1, 2, 4])


def check_queue(make: Make, key: str = "float32") -> None:
    queue = ks.PriorityQueue()
    queue.push(make([5, 2, 5, 1], key), make([0, 1, 2, 3], "int32"))
    _expect(queue.pop(3).values, [3, 1, 0])


def check_topk(make: Make, score: str = "float32") -> None:
    _expect(ks.segment_topk(make([0, 3, 4], "int32"), make([2, 9, 4, 7], score), 2).indices, [[1, 2], [3, -1]])


def check_sampling(make: Make, weight: str = "float32") -> None:
    _expect(ks.sample(make([[0.2, 0.7, 0.1], [0, 0, 1]], weight), top_p=0.5, seed=1), [1, 2])


def check_neighbours(make: Make, index: str = "int32") -> None:
    _expect(ks.segment_sample(make([0, 2, 3], index), 2, seed=1), [[0, 1], [2, -1]])


def check_records(make: Make) -> None:
    _expect(ks.pack([make([1, 2], "uint8"), make([0, 1], "uint8")]), [[1], [258]])


def check_stage(make: Make, weight: str = "float32") -> None:
    """The bias lifts the second token, the penalty sinks the third, and the mask rules out the last."""
    bias = ks.Bias(make([[1]], "int32"), make([[5]], "float32"))
    penalties = ks.Penalties(make([[0, 0, 1, 0]], "int32"), presence=9.0)
    stage: dict[str, Any] = {"allowed": make([[7]], "int32"), "bias": bias, "penalties": penalties}
    result = ks.sample_logits(make([[2, 0, 8, 9]], weight), temperature=0, seed=1, top_logprobs=2, **stage)
    _expect(result.tokens, [1])
    _expect(result.top_tokens, [[2, 0]])


def check_drafts(make: Make, weight: str = "float32") -> None:
    logits = make([[[0, 9, 0], [9, 0, 0], [0, 0, 9]]], weight)
    _expect(ks.verify_drafts(logits, make([[1, 2]], "int32"), temperature=0, seed=1).tokens, [[1, 0, -1]])


CHECKS: dict[str, Callable[[Make], None]] = {
    "hashing": check_hashing,
    "eviction": check_eviction,
    "records": check_records,
    "merge": check_merge,
    "queue": check_queue,
    "top-k": check_topk,
    "neighbours": check_neighbours,
    "sampling": check_sampling,
    "serving": check_stage,
    "drafts": check_drafts,
}


def _warm_growth(make: Make, key: str, value: str) -> None:
    table, indexer = ks.HashMap(), ks.Indexer()
    for length in 10, 100_000:
        keys = make(np.arange(length), key)
        table.insert(keys, make(np.ones(length), value))
        indexer.insert(keys)
    table.insert(keys, 1, reduce="sum")
    table.erase(keys)
    ks.unique(keys)


def _warm_merges(make: Make, key: str) -> None:
    keys = make([1, 2], key)
    ks.merge(keys, keys, return_index=False)
    ks.merge_by_key(keys, keys, keys, keys)


def _warm_long_rows(make: Make, index: str) -> None:
    ks.segment_topk(make([0, 5, 2**20], index), make(np.arange(2**20), "float32"), 4)


def _warm_logits(make: Make, weight: str) -> None:
    ks.sample_logits(make(np.zeros((2, 9999)), weight), 50, 0.9, seed=1)


def warm_ups(make: Make, integers: tuple[str, ...], half: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Named jobs that between them use the common kernels, for a library's integers and its usual 16-bit float."""
    jobs: list[tuple[Any, ...]] = [(check_topk, "top-k", half)]
    for key in integers:
        for value in "float32", key:
            jobs += (check_hashing, "hashing", key, value), (_warm_growth, "growing tables", key, value)
        jobs += (check_eviction, "eviction", key), (_warm_long_rows, "top-k of long rows", key)
        jobs.append((check_neighbours, "neighbours", key))
    for key in *integers, "float32":
        jobs += (check_merge, "merge", key), (_warm_merges, "merge by key", key), (check_queue, "queue", key)
    for weight in "float32", half:
        jobs += (check_sampling, "sampling", weight), (_warm_logits, "sampling of logits", weight)
        jobs += (check_stage, "serving", weight), (check_drafts, "drafts", weight)
    for job, name, *dtypes in jobs:
        yield f"{name} ({', '.join(dtypes)})", functools.partial(job, make, *dtypes)
