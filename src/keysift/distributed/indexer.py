"""An indexer over several ranks."""

from __future__ import annotations

from typing import Any, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from keysift.backends import Array, Backend, as_flag, as_mask, untraced
from keysift.core.dtypes import INT64
from keysift.core.interrupts import atomic
from keysift.core.typing import No, Yes
from keysift.distributed.hash_map import ShardedHashMap
from keysift.distributed.sharded import Sharded
from keysift.hashing import HashMap, Indexer, arguments
from keysift.hashing.indexer import IndexerKeywords
from keysift.hashing.ops import batch_shape
from keysift.hashing.unique import assign_ids_alone


class ShardedIndexer(Sharded):
    """An `Indexer` of PyTorch tensors that keeps each key on one rank of `group`, and always grows.

    Its methods are collective, and wait for the GPU. Ids are those that one indexer would give to the ranks' batches
    in rank order. Bad input on one rank raises on all.

    >>> ix = ks.distributed.ShardedIndexer()  # doctest: +SKIP
    >>> ids = ix.insert(keys)  # doctest: +SKIP
    """

    _saved_as = "Indexer"

    def __init__(
        self,
        group: Any = None,
        *,
        capacity: int | None = None,
        key_dtype: Any = None,
        key_shape: tuple[int, ...] = (),
        device: Any = None,
        grow: bool = True,
    ) -> None:
        layout = {"key_dtype": key_dtype, "key_shape": key_shape, "value_dtype": INT64, "value_shape": ()}
        super().__init__(group, capacity, grow, device, **layout)
        self._by_id = ShardedHashMap(
            group, capacity=capacity, key_dtype=INT64, value_dtype=key_dtype, value_shape=key_shape, device=device
        )
        """The keys again, sharded by id, for `decode`."""

    @overload
    def insert(self, keys: Any, *, return_new: No = False, **kw: Unpack[IndexerKeywords]) -> Tensor: ...
    @overload
    def insert(self, keys: Any, *, return_new: Yes, **kw: Unpack[IndexerKeywords]) -> tuple[Tensor, Tensor]: ...
    @overload
    def insert(self, keys: Any, *, return_new: bool, **kw: Unpack[IndexerKeywords]) -> Any: ...
    @untraced
    @atomic
    def insert(self, keys: Any, *, mask: Any = None, return_new: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Do what `Indexer.insert` does."""
        layout, backend = self._agree_on_layout(keys, 0), self._backend_for(keys)
        key_shape = self._local._key_shape
        with self._comm.step("insert") as step:
            self._local._begin_write()
            if layout is None:
                return Indexer(key_shape=key_shape, device=backend.device).insert(
                    keys, mask=mask, return_new=return_new
                )
            return_new = as_flag(return_new, "return_new")
            keys = arguments.take_keys(backend, keys, layout["key_dtype"], key_shape)
            mask = as_mask(backend, mask, batch_shape(keys.shape, key_shape))
            table, numbers, _ = assign_ids_alone(backend, keys, key_shape, mask)
            distinct = table.key_rows(table.count())
            route = self._route(step, backend, distinct)

        # An unknown key goes to the lowest rank that has it, which numbers such keys in its batch's order.
        self._settle(layout, backend)
        mine = route.send_keys()
        _, claims = Indexer(key_shape=key_shape).insert(mine, mask=~self._local.contains(mine), return_new=True)
        claimed = route.answer(claims)
        first_id = len(self) + sum(self._comm.counts("number", int(claimed.sum()))[: self._comm.rank])
        self._local.insert(mine, route.send(first_id + claimed.cumsum(0) - 1), mask=claims)
        ids = route.answer(self._local.get(mine))
        self._by_id.insert(ids, distinct, mask=claimed)

        # Masked entries have the number -1, and so read what is appended here.
        result = torch.cat([ids, ids.new_full((1,), -1)])[numbers]
        if not return_new:
            return result
        added = torch.cat([claimed, claimed.new_zeros(1)])[numbers]
        return result, Indexer().insert(numbers, mask=added, return_new=True)[1]

    def lookup(self, keys: Any) -> Tensor:
        """Do what `Indexer.lookup` does."""
        return self._find("lookup", keys)[0]

    @untraced
    def decode(self, ids: Any) -> Tensor:
        """Do what `Indexer.decode` does."""
        backend = self._backend_for(ids)
        with self._comm.step("decode"):
            ids = arguments.take_ids(backend, ids)
        return self._by_id.get(ids, default=0)

    @untraced
    def keys(self) -> Tensor:
        """Return all keys, by id, on every rank."""
        keys, ids = self._gather_items("keys")
        return self._backend_for(keys).put_rows(torch.empty_like(keys), ids, keys, False)

    def _tables(self) -> list[HashMap]:
        return [self._local, self._by_id._local]

    def _moved(self, device: torch.device | None) -> ShardedIndexer:
        moved = super()._moved(device)
        moved._by_id = self._by_id._moved(device)
        return moved

    def _restore_entries(self, keys: Array, ids: Array) -> None:
        backend: Backend = self._backend_for(keys)
        self._settle(self._layout(), backend)
        with self._comm.step("restore") as step:
            route = self._route(step, backend, keys)
        self._local.insert(route.send_keys(), route.send(ids))
        self._by_id.insert(ids, keys)
