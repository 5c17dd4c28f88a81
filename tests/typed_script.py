"""A user's script for mypy, never run. Each wrong line ignores its error, and mypy reports an ignore that is unused."""

from typing import Any

import jax
import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from typing_extensions import assert_type

import keysift as ks


def functions(t: torch.Tensor, p: torch.nn.Parameter, j: jax.Array, n: NDArray[np.float32], column: pl.Series) -> None:
    assert_type(ks.topk(t, 2), ks.TopK[torch.Tensor])
    assert_type(ks.topk(p, 2).valid, torch.Tensor)
    assert_type(ks.topk(j, 2).values, jax.Array)
    assert_type(ks.topk(n, 2).indices, NDArray[Any])
    assert_type(ks.topk([1.0], 2).indices, NDArray[Any])
    assert_type(ks.topk(column, 2).indices, NDArray[Any])
    assert_type(ks.segment_topk(n, t, 2), ks.TopK[torch.Tensor])
    assert_type(ks.segment_topk_mask(t, n, [1, 2]), NDArray[Any])
    assert_type(ks.group_topk([0], j, 2, 1), ks.TopK[jax.Array])
    assert_type(ks.group_topk_mask([0], t, 2, 1), torch.Tensor)
    assert_type(ks.merge(t, n, descending=True), ks.Merged[torch.Tensor])
    assert_type(ks.merge([1], t, return_index=False), NDArray[Any])
    assert_type(ks.merge(t, t).index, torch.Tensor)
    assert_type(ks.merge_by_key(j, {}, j, {})[0], jax.Array)
    assert_type(ks.unique(t), torch.Tensor)
    assert_type(ks.unique(n, return_counts=True), tuple[NDArray[Any], ...])
    assert_type(ks.unique(j, return_index=True, return_inverse=True), tuple[jax.Array, ...])
    assert_type(ks.sample(t, top_k=t, seed=np.int64(1)), torch.Tensor)
    assert_type(ks.sample_logits(j, 50, None, seed=j), jax.Array)
    assert_type(ks.sample_logits(t, logprobs="raw"), tuple[torch.Tensor, torch.Tensor])
    assert_type(ks.filter_probs(n, min_p=0.1), NDArray[Any])
    assert_type(ks.filter_logits(t, temperature=1), torch.Tensor)


def containers(t: torch.Tensor, flag: bool) -> ks.TopK:
    assert_type(ks.Indexer().insert(t), Any)
    assert_type(ks.Indexer().insert(t, return_new=True), tuple[Any, Any])
    assert_type(ks.HashMap().insert(t, 1, reduce="sum"), None)
    assert_type(ks.HashMap().insert(t, 1, return_won=flag), Any)
    assert_type(ks.PriorityQueue().pop(1), ks.Popped[Any])
    m = ks.jax.HashMap(8, key_dtype="int32", value_dtype="int32")
    assert_type(m.insert([1], 1).find([1]), ks.Found[jax.Array])
    assert_type(ks.jax.Indexer(8, key_dtype="int32").insert([1]), tuple[ks.jax.Indexer, jax.Array])
    assert_type(ks.jax.PriorityQueue(8, key_dtype="int32").peek(1), ks.Popped[jax.Array])
    assert_type(ks.distributed.ShardedIndexer().insert(t, mask=t), torch.Tensor)
    assert_type(ks.distributed.ShardedHashMap().find(t), ks.Found[torch.Tensor])
    assert_type(ks.nn.IdLookup(8)(t), torch.Tensor)
    assert_type(ks.nn.IdLookup(8)(t, return_new=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(ks.nn.IdEmbedding(8, 4)(t, now=1), torch.Tensor)
    assert_type(ks.nn.SegmentTopK(2)(t, t), ks.TopK[torch.Tensor])
    return ks.topk(t, 2)


def mistakes(t: torch.Tensor) -> NDArray[Any]:
    ks.typo_name()  # type: ignore[attr-defined]
    ks.nn.IdLookups(8)  # type: ignore[attr-defined]
    ks.HashMap().insert(t, 1, reduce="summ")  # type: ignore[call-overload]
    ks.distributed.ShardedHashMap().insert(t, 1, reduce="summ")  # type: ignore[call-overload]
    ks.Indexer().insert(t, return_new=True).tolist()  # type: ignore[attr-defined]
    ks.sample_logits(t, logprobs="all")  # type: ignore[call-overload]
    ks.sample_logits(t, temprature=0.5)  # type: ignore[call-overload]
    ks.sample(t, top_k=0.9)  # type: ignore[arg-type]
    ks.topk([1.0], 1).values.cuda()  # type: ignore[attr-defined]
    return ks.sample(t)  # type: ignore[arg-type]
