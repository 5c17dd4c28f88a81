"""An indexer's contents as the plain tensors of a `state_dict`, and back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from keysift.backends import backend_of
from keysift.container import locked
from keysift.core.dtypes import INT64
from keysift.hashing import Indexer
from keysift.hashing.eviction.container import check_usage
from keysift.hashing.eviction.layout import MAX_USES
from keysift.hashing.eviction.table import EvictingTable

KEYS, USAGE = ("keys", "count"), ("last_used", "uses", "clock")


class Contents(NamedTuple):
    """Holds the rows in use, on the indexer's device. Without usage, each key has come once, at time 0."""

    keys: Tensor
    last_used: Tensor | None = None
    uses: Tensor | None = None
    clock: int = 0


def names_of(indexer: Indexer) -> tuple[str, ...]:
    return KEYS + USAGE if indexer._evict else KEYS


def as_tensor(indexer: Indexer, name: str) -> Tensor:
    """Returns one of the tensors. Its shape does not depend on the contents, so this does not wait."""
    if name in ("count", "clock"):
        tensor: Tensor = indexer.size if name == "count" else indexer.clock
    else:
        ids = torch.arange(indexer.capacity, device=indexer.device)
        tensor = indexer.decode(ids) if name == "keys" else getattr(indexer.usage(ids), name)
    return tensor


@locked
def as_tensors(indexer: Indexer) -> dict[str, Tensor]:
    return {name: as_tensor(indexer, name) for name in names_of(indexer)}


def checked(indexer: Indexer, tensors: dict[str, Tensor]) -> Contents:
    """Returns the contents of saved tensors, once they are seen to be consistent and to fit the indexer."""
    keys, count = tensors["keys"], tensors["count"]
    if keys.ndim != 1 or count.numel() != 1 or not 0 <= int(count) <= min(len(keys), indexer.capacity):
        raise ValueError(
            f"a count of {count.tolist()} and keys of shape {tuple(keys.shape)} "
            f"do not fit a capacity of {indexer.capacity}"
        )
    used = backend_of(keys, "keys").asarray(keys[: int(count)], "keys", indexer._key).to(indexer.device)
    trial = Indexer(len(used))
    trial.insert(used)
    if len(trial) != len(used):
        raise ValueError(f"the keys must be distinct, but {len(used) - len(trial)} are repeats")
    if "clock" not in tensors:
        return Contents(used)
    last_used, uses, clock = (backend_of(used, "keys").asarray(tensors[name], name, INT64) for name in USAGE)
    if not last_used.shape == uses.shape == keys.shape or clock.numel() != 1:
        shapes = ", ".join(str(tuple(tensors[name].shape)) for name in USAGE)
        raise ValueError(f"last_used and uses must have the keys' shape, and clock must be one number; got {shapes}")
    last_used, uses = last_used[: len(used)], uses[: len(used)]
    check_usage(clock.reshape(1), "clock", int(INT64.highest))
    check_usage(last_used, "last_used", int(clock))
    check_usage(uses, "uses", MAX_USES)
    return Contents(used, last_used, uses, int(clock))


@locked
def replace(indexer: Indexer, contents: Contents) -> None:
    """Refills the indexer in place, so that captured graphs stay valid."""
    indexer.clear()
    indexer.insert(contents.keys, now=0 if indexer._evict else None)
    if isinstance(indexer._table, EvictingTable):
        indexer._table.set_usage(contents.clock, contents.last_used, contents.uses)
