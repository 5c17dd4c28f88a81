"""The operation that prepares a batch for sending."""

from __future__ import annotations

from keysift.core.dtypes import INT32, INT64, DType
from keysift.core.operation import Operation, Spec

MAX_RANKS = 4096


def position_dtype(keys: Spec) -> DType:
    return INT32 if keys.shape[0] < 2**31 else INT64


def _partitioned(ranks: int, keys: Spec, mask: Spec | None) -> list[Spec]:
    if ranks > MAX_RANKS:
        raise ValueError(f"group has {ranks} ranks, but a table can be sharded over at most {MAX_RANKS}")
    return [keys, Spec(keys.shape[:1], position_dtype(keys)), Spec((ranks,), INT64)]


PARTITION = Operation(
    "partition", _partitioned, cpu="keysift.distributed.cpu:partition", cuda="keysift.distributed.cuda:plan_partition"
)
"""Gives the keys that differ in their bits, grouped by owner in any order; where each key is among those, or -1 if it
is masked; and the groups' lengths. Scalar: a seed for finding the duplicates."""
