"""The part of `Indexer` that concerns eviction."""

from __future__ import annotations

from typing import Any, Generic

from typing_extensions import NamedTuple

from keysift.backends import Array, Backend, as_count, as_integer, as_mask, is_empty_list, is_number, literals
from keysift.container import locked, traceable
from keysift.core.dtypes import BOOL, INT32, INT64
from keysift.core.operation import Spec
from keysift.core.typing import A_co
from keysift.hashing.arguments import length_of_write, saved_length, take_ids, take_keys
from keysift.hashing.eviction.layout import MAX_ROWS, MAX_USES, Policy
from keysift.hashing.eviction.table import EvictingTable
from keysift.hashing.keyed import KeyedContainer
from keysift.hashing.ops import batch_shape
from keysift.hashing.table import Source, Table


class Evicted(NamedTuple, Generic[A_co]):
    """Where `valid` is true, a new key took the id of the one in `keys`. Elsewhere `keys` holds zeros.

    >>> ix = ks.Indexer(1, evict="lru")
    >>> ids = ix.insert([70])
    >>> ids, (keys, valid) = ix.insert([10], return_evicted=True)
    """

    keys: A_co
    valid: A_co


class Usage(NamedTuple, Generic[A_co]):
    """`Indexer.usage` returns the clock at which each id was last used, and how often its key has come.

    >>> last_used, uses = ks.Indexer(8, evict="lru").usage([0, 1])
    """

    last_used: A_co
    uses: A_co


def check_policy(evict: Any, min_idle: Any, capacity: Any) -> int:
    """Checks the options of an indexer, and returns `min_idle`."""
    if evict is not None and (not isinstance(evict, str) or evict not in ("lru", "lfu")):
        kind = ValueError if isinstance(evict, str) else TypeError
        raise kind(f'evict must be "lru", "lfu" or None, got {evict!r}')
    idle = as_integer(min_idle, "min_idle")
    if not 1 <= idle <= INT64.highest:
        raise ValueError(f"min_idle must be from 1 to 2^63 - 1, so that a call cannot evict its own keys; got {idle}")
    if evict is None and idle != 1:
        raise ValueError(f'min_idle={idle} means nothing without eviction; pass evict="lru" or "lfu" too')
    if evict and (capacity is None or as_count(capacity, "capacity") > MAX_ROWS):
        raise ValueError(f"evict={evict!r} needs a capacity of at most {MAX_ROWS:,}, got {capacity}")
    return idle


def take_now(backend: Backend, now: Any) -> Source | None:
    if now is None:
        return None
    if is_number(now):
        literals.require_fit(now, backend.index_dtype, "now")
        if not backend.compiles_scalars:
            return None, int(now)
    array = backend.asarray(now, "now", backend.index_dtype)
    if array.ndim:
        raise ValueError(f"now must be a whole number or a 0-d array, got shape {tuple(array.shape)}")
    return array, 0


class EvictingContainer(KeyedContainer):
    """With `_evict`, the table is an `EvictingTable`. Without, the calls of this class raise."""

    _evict: str | None = None
    _min_idle = 1
    _early_clock = 0
    """This is the clock until there is a table."""

    def _require_eviction(self, name: str) -> None:
        if self._evict is None:
            raise ValueError(f'{name} needs an indexer that evicts; make it with evict="lru" or "lfu"')

    def _with_usage(self, table: Table) -> EvictingTable:
        """Returns the table itself, unless it is new."""
        if isinstance(table, EvictingTable):
            return table
        policy = Policy(self._evict == "lfu", self._min_idle, table.geometry.rows)
        return EvictingTable.around(table, policy, self._early_clock)

    def _allocate_early(self) -> None:
        super()._allocate_early()
        if self._evict and self._table:
            self._table = self._with_usage(self._table)

    def _rebind(self, backend: Backend, state: list[Array]) -> None:
        if isinstance(table := self._table, EvictingTable):
            self._table = EvictingTable(backend, table.geometry, state, table.policy)
        else:
            super()._rebind(backend, state)

    def _signature(self) -> tuple[Any, ...]:
        layout, *rest = super()._signature()
        return (layout, self._evict, self._min_idle) if self._evict else layout, *rest

    def _insert_evicting(
        self, backend: Backend, keys: Any, mask: Any, now: Any, return_new: bool, return_evicted: bool
    ) -> list[Array]:
        """Returns what `EvictingTable.insert_evicting` does. An empty list settles nothing, but moves the clock."""
        now, untyped = take_now(backend, now), is_empty_list(keys)
        keys = take_keys(backend, keys, self._key, self._key_shape)
        batch = batch_shape(keys.shape, self._key_shape)
        mask = as_mask(backend, mask, batch)
        if untyped and self._table is None:
            ids, new, valid = (backend.empty(batch, dtype) for dtype in (backend.index_dtype, BOOL, BOOL))
            later = self._early_clock + 1 if now is None else now[1] if now[0] is None else int(now[0])
            self._early_clock = min(max(self._early_clock, later), int(INT64.highest))
            return [ids, new, keys, valid]
        schema = self._schema(backend, backend.dtype(keys))
        table = self._with_usage(self._table_for(backend, schema, keys, mask, length_of_write(batch)))
        results = table.insert_evicting(keys, mask, now, return_new, return_evicted)
        self._adopt(table)
        return results

    def _export_usage(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Returns the settings and contents that eviction adds. Times are int32 if the clock fits in that."""
        clock, contents = int(self.clock), {}
        if isinstance(table := self._table, EvictingTable):
            backend = table.backend
            every_id = backend.nonzero(backend.full((table.count(),), True, BOOL))
            last_used, uses = table.usage(every_id)
            last_used = last_used if clock > INT32.highest else backend.cast(last_used, INT32)
            contents = {"last_used": last_used, "uses": backend.cast(uses, INT32)}
        return {"evict": self._evict, "min_idle": self._min_idle, "clock": clock}, contents

    def _restore_usage(self, clock: Any, contents: dict[str, Array]) -> None:
        """Takes the saved usage once the keys are in."""
        if not 0 <= as_integer(clock, "the saved clock") <= self._idle_backend().index_dtype.highest:
            raise ValueError(f"the saved clock must be 0 or more and fit the dtype of the ids, got {clock}")
        if not isinstance(table := self._table, EvictingTable):
            self._early_clock = clock
            return
        backend, columns = table.backend, []
        for name, highest in [("last_used", clock), ("uses", MAX_USES)] if contents else []:
            dtype = INT32 if highest <= INT32.highest else INT64
            if saved_length(backend, saved := contents[name], name, dtype, ()) != len(contents["keys"]):
                raise ValueError(f"{len(contents['keys'])} saved keys have {len(saved)} entries of {name}")
            check_usage(saved, name, highest)
            columns.append(backend.asarray(saved, name, backend.index_dtype))
        table.set_usage(clock, *columns)

    # For users

    @property
    def clock(self) -> Array:
        """The time of the latest `insert`, as a new 0-d array; `None` without `evict`. Does not wait for the GPU."""
        return self._clock() if self._evict else None

    @traceable(lambda self: [Spec((), INT64)])
    def _clock(self) -> Array:
        if isinstance(self._table, EvictingTable):
            return self._table.clock()
        return (backend := self._idle_backend()).full((), self._early_clock, backend.index_dtype)

    @traceable(lambda self, ids: [Spec(literals.shape_of(ids), INT64)] * 2, lambda _, pair: Usage(*pair))
    def usage(self, ids: Any) -> Usage:
        """Return when and how often each of `ids` was used; zeros where one has no key. Does not wait for the GPU.

        >>> ix = ks.Indexer(8, evict="lfu")
        >>> ids = ix.insert([70, 10, 70], now=5)
        >>> [part.tolist() for part in ix.usage([0, 1, 2])]
        [[5, 5, 0], [2, 1, 0]]
        """
        self._require_eviction("usage")
        table = self._with_usage(self._table or self._empty_table(self._backend_for(ids, "ids")))
        return Usage(*table.usage(take_ids(table.backend, ids)))

    @traceable(lambda self: [])
    def halve_uses(self) -> None:
        """Halve the `uses` of every key, rounding down, so that old popularity fades. Does not wait for the GPU.

        >>> ix = ks.Indexer(8, evict="lfu")
        >>> ids = ix.insert([7, 7, 7])
        >>> ix.halve_uses()
        >>> ix.usage([0]).uses.tolist()
        [1]
        """
        self._require_eviction("halve_uses")
        self._begin_write()
        if isinstance(self._table, EvictingTable):
            self._table.halve_uses()

    @locked
    def reserve(self, n: int) -> None:
        if self._evict and as_count(n, "n") > MAX_ROWS:
            raise ValueError(f"n must be at most {MAX_ROWS:,} for an indexer that evicts, got {n:,}")
        super().reserve(n)

    @traceable(lambda self: [])
    def clear(self) -> None:
        super().clear()
        self._early_clock = 0

    reserve.__doc__, clear.__doc__ = KeyedContainer.reserve.__doc__, KeyedContainer.clear.__doc__


def check_usage(saved: Array, name: str, highest: int) -> None:
    least, most = (int(saved.min()), int(saved.max())) if len(saved) else (0, 0)
    if least < 0 or most > highest:
        raise ValueError(f"the saved {name} must lie from 0 to {highest}, got {least} to {most}")
