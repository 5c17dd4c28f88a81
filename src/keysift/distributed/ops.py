"""The operation that prepares a batch for sending."""

from __future__ import annotations

from typing import Final

from keysift.core.dtypes import INT32, INT64
from keysift.core.operation import Operation, Spec

MAX_RANKS = 4096
OWNER_SEED: Final = 0x243F6A8885A308D3
"""The hash that picks a key's owner starts from this seed and mixes with this multiplier, on every device."""
MULTIPLIER: Final = 0xD1342543DE82EF95


def _partitioned(ranks: int, keys: Spec, mask: Spec | None) -> list[Spec]:
    if ranks > MAX_RANKS:
        raise ValueError(f"group has {ranks} ranks, but a table can be sharded over at most {MAX_RANKS}")
    return [keys, Spec(keys.shape[:1], INT32 if keys.shape[0] < 2**31 else INT64), Spec((ranks,), INT64)]


PARTITION = Operation(
    "partition", _partitioned, cpu="keysift.distributed.cpu.partition:partition",
    cuda="keysift.distributed.cuda.partition:plan_partition", scalars=1,
)  # fmt: skip
"""Gives the keys that differ in their bits, grouped by owner in any order; where each key is among those, or -1 if it
is masked; and the groups' lengths. The scalar is a seed for finding the duplicates."""
