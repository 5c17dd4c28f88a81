"""Numbers keys in order of first appearance."""

from __future__ import annotations

import math
from typing import Any, TypedDict, overload

from typing_extensions import Unpack

from keysift.backends import Array, Backend, as_flag, as_mask, columns, is_empty_list, is_literal
from keysift.backends.literals import shape_of
from keysift.container import locked, traceable
from keysift.core.dtypes import BOOL, INT64, DType
from keysift.core.operation import Spec
from keysift.core.typing import Evict, No, Yes
from keysift.cpu import pool
from keysift.hashing import arguments, rows
from keysift.hashing.eviction.container import Evicted, EvictingContainer, check_policy
from keysift.hashing.geometry import Schema
from keysift.hashing.ops import batch_shape
from keysift.hashing.table import Table
from keysift.hashing.tuning import (
    CPU_FIRST_UNIQUE,
    CPU_MAX_PARTS_IN_ORDER,
    CPU_SAMPLE_STEP,
    CPU_SHORTEST_TRIAL,
    CPU_TRIAL_SHARE,
    CPU_UNIQUE_GRAIN,
)
from keysift.hashing.unique import assign_ids_alone, factorize


class IndexerKeywords(TypedDict, total=False):
    """The overloads of every indexer's `insert` share these keywords."""

    mask: Any


class TimedKeywords(IndexerKeywords, total=False):
    """Those of the indexers that can evict share these."""

    now: Any


class Indexer(EvictingContainer):
    """Gives keys the ids 0, 1, 2, … in order of first appearance, so that they can index the rows of an array.

    A key is a number, or an array of `key_shape`. The first write settles what the arguments leave open. With
    `grow=True`, `capacity` is a hint. With `grow=False` it is exact: writes never wait for the GPU, and new keys that
    do not fit are turned away, which sets `overflowed`.

    With `evict="lru"` or `"lfu"` the capacity is exact, and a new key takes the id of the least recently or least
    frequently used one that has been idle for `min_idle` ticks of the indexer's `clock`.

    >>> ix = ks.Indexer()
    >>> ix.insert([70, 10, 70, 40]).tolist()
    [0, 1, 0, 2]
    """

    _saved_as = "Indexer"

    def __init__(
        self,
        capacity: int | None = None,
        *,
        key_dtype: Any = None,
        key_shape: tuple[int, ...] = (),
        device: Any = None,
        grow: bool = True,
        evict: Evict | None = None,
        min_idle: int = 1,
    ) -> None:
        self._evict, self._min_idle = evict, check_policy(evict, min_idle, capacity)
        super().__init__(capacity, as_flag(grow, "grow") and not evict, device, key_shape, key_dtype)
        self._allocate_early()

    def _schema(self, backend: Backend, key: DType) -> Schema:
        return Schema(key, self._key_shape, backend.index_dtype, None)

    def _insert_results(
        self, keys: Any, *, return_new: Any = False, return_evicted: Any = False, **_: Any
    ) -> list[Spec]:
        flags = self._per_key(keys, BOOL)
        evicted = [self._per_key(keys, self._key, self._key_shape), flags] if return_evicted else []
        return [self._per_key(keys, INT64), *([flags] if return_new else []), *evicted]

    def _assemble_insert(self, arrays: list[Array]) -> Any:
        if len(arrays) > 2:
            return *arrays[:-2], Evicted(*arrays[-2:])
        return tuple(arrays) if len(arrays) == 2 else arrays[0]

    @overload
    def insert(
        self, keys: Any, *, return_new: No = False, return_evicted: No = False, **kw: Unpack[TimedKeywords]
    ) -> Array: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: Yes, return_evicted: No = False, **kw: Unpack[TimedKeywords]
    ) -> tuple[Array, Array]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: No = False, return_evicted: Yes, **kw: Unpack[TimedKeywords]
    ) -> tuple[Array, Evicted]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: Yes, return_evicted: Yes, **kw: Unpack[TimedKeywords]
    ) -> tuple[Array, Array, Evicted]: ...
    @overload
    def insert(
        self, keys: Any, *, return_new: bool = ..., return_evicted: bool = ..., **kw: Unpack[TimedKeywords]
    ) -> Any: ...
    @traceable(_insert_results, _assemble_insert)
    def insert(
        self, keys: Any, *, mask: Any = None, return_new: bool = False, now: Any = None, return_evicted: bool = False
    ) -> Any:
        """Return the ids of `keys`, and give new keys theirs. Waits for the GPU only if the indexer may have to grow.

        Keys that are masked out or turned away get -1. With `return_new`, the result is `(ids, new)`, where `new` is
        true at the first occurrence of each key that this call added. An indexer that evicts moves its clock up to
        `now`, or else on by one, and with `return_evicted` it adds an `Evicted` to the result.

        >>> [part.tolist() for part in ks.Indexer().insert([8, 3, 8], return_new=True)]
        [[0, 1, 0], [True, True, False]]
        """
        self._begin_write()
        backend, return_new = self._backend_for(keys, "keys"), as_flag(return_new, "return_new")
        if self._evict:
            return_evicted = as_flag(return_evicted, "return_evicted")
            ids, new, *evicted = self._insert_evicting(backend, keys, mask, now, return_new, return_evicted)
            if return_evicted:
                return (ids, new, Evicted(*evicted)) if return_new else (ids, Evicted(*evicted))
        else:
            if now is not None or (return_evicted is not False and as_flag(return_evicted, "return_evicted")):
                self._require_eviction("return_evicted" if now is None else "now")
            ids, new = self._assign_ids(backend, keys, mask, return_new)
        return (ids, new) if return_new else ids

    def _deduplicate_first(self, backend: Backend, schema: Schema, keys: Array, n: int) -> list[Array]:
        """Returns the results of `factorize` if a first write, which must size the table, should start from them.

        On the CPU they cost less than to estimate the number of keys and then look up each, unless many are distinct.
        """
        if self._table is not None or not self._grow or n <= max(self._capacity, CPU_FIRST_UNIQUE) or backend.on_gpu:
            return []
        if pool.parts_for(n, CPU_UNIQUE_GRAIN) > CPU_MAX_PARTS_IN_ORDER:
            sample = backend.copy(keys.reshape(n, *self._key_shape)[::CPU_SAMPLE_STEP])
            repeats = 4 * factorize(backend, schema, sample)[0].shape[0] < 3 * sample.shape[0]
            return factorize(backend, schema, keys, return_inverse=True) if repeats else []
        trial = n // CPU_TRIAL_SHARE if n // CPU_TRIAL_SHARE >= CPU_SHORTEST_TRIAL else 0
        return factorize(backend, schema, keys, return_inverse=True, trial=trial)

    def _assign_ids(self, backend: Backend, keys: Any, mask: Any = None, return_new: bool = False) -> list[Array]:
        untyped = is_empty_list(keys)
        keys = arguments.take_keys(backend, keys, self._key, self._key_shape)
        batch = batch_shape(keys.shape, self._key_shape)
        mask = as_mask(backend, mask, batch)
        if untyped:
            return [backend.empty(batch, backend.index_dtype), backend.empty(batch, BOOL)]
        schema, n = self._schema(backend, backend.dtype(keys)), arguments.length_of_write(batch)
        if mask is None and not return_new and (found := self._deduplicate_first(backend, schema, keys, n)):
            distinct, _, ids, _ = found
            table = Table.create(backend, schema, max(self._capacity, count := distinct.shape[0]))
            table.assign_ids(distinct, None)
            self._adopt(table)
            self._bound = count
            return [ids, None]
        table = self._table_for(backend, schema, keys, mask, n)
        results = table.assign_ids(keys, mask, return_new)
        self._adopt(table)
        return results

    @traceable(lambda self, keys: [self._per_key(keys, INT64)])
    def lookup(self, keys: Any) -> Array:
        """Return the ids of `keys`, with -1 for unknown ones. Does not wait for the GPU.

        >>> ix = ks.Indexer()
        >>> ids = ix.insert([70, 10])
        >>> ix.lookup([10, 5]).tolist()
        [1, -1]
        """
        table, keys, mask = self._queries(keys)
        return table.lookup(keys, mask)[0]

    @locked
    def keys(self) -> Array:
        """Return all keys, by id. Waits for the GPU.

        >>> ix = ks.Indexer()
        >>> ids = ix.insert([70, 10, 70])
        >>> ix.keys().tolist()
        [70, 10]
        """
        table = self._table or self._empty_table()
        return table.keys(table.count())

    @traceable(lambda self, ids: [Spec((*shape_of(ids), *self._key_shape), self._key)])
    def decode(self, ids: Any) -> Array:
        """Return the keys of `ids`, with zeros where an id has none. Does not wait for the GPU.

        >>> ix = ks.Indexer()
        >>> ids = ix.insert([70, 10])
        >>> ix.decode([1, -1, 0]).tolist()
        [10, 0, 70]
        """
        table = self._table or self._empty_table(self._backend_for(ids, "ids"))
        return table.decode(arguments.take_ids(table.backend, ids))

    @locked
    def index_put_(self, table: Any, keys: Any, values: Any, accumulate: bool = False) -> Array:
        """Do `table[self.insert(keys)] = values`, or `+=` with `accumulate`, and return `table`. Waits for the GPU.

        Of equal keys the last wins, and keys that are turned away are skipped. Differentiable in `table` and `values`.
        A JAX array cannot change, so there the result is a new one.

        >>> ks.Indexer().index_put_(np.zeros(3), [70, 10, 70], [1.0, 2.0, 3.0], accumulate=True).tolist()
        [4.0, 2.0, 0.0]
        """
        self._begin_write()
        if self._evict:
            raise ValueError("index_put needs lasting ids, and this indexer evicts; write to the ids from `insert`")
        accumulate = as_flag(accumulate, "accumulate")
        home = rows.backend_of_writable(table)
        backend = self._backend_for(table if is_literal(keys) else keys, "keys")
        taken = arguments.take_keys(backend, keys, self._key, self._key_shape)
        batch = batch_shape(taken.shape, self._key_shape)
        if is_empty_list(keys):
            return table
        values = rows.take_values(home, table, values, batch)
        if (needed := self._rows_needed(backend, taken, math.prod(batch), len(table))) > len(table):
            raise ValueError(f"table must have {needed} rows for the ids of these keys, got {len(table)}")
        return rows.put(home, table, self._assign_ids(backend, taken)[0], values, accumulate)

    def _rows_needed(self, backend: Backend, keys: Array, n: int, enough: int) -> int:
        """Returns how many rows the ids of `keys` would need, or an upper bound if that is at most `enough`."""
        count = len(self)
        most = count + n if self._grow else min(count + n, self._capacity)
        if most <= enough or n == 0:
            return min(most, enough)
        known = (self._table or self._empty_table(backend, backend.dtype(keys))).lookup(keys, None)[0]
        unknown = assign_ids_alone(backend, keys, self._key_shape, backend.asarray(known < 0, "mask"))[0].count()
        return min(count + unknown, most) if unknown and most > count else int(known.max()) + 1

    @locked
    def index_put(self, table: Any, keys: Any, values: Any, accumulate: bool = False) -> Array:
        """Do `index_put_` on a copy of `table`, and return the copy. Waits for the GPU.

        >>> ks.Indexer().index_put(np.zeros(3), [70, 10, 70], [1.0, 2.0, 3.0]).tolist()
        [3.0, 2.0, 0.0]
        """
        values = columns.in_order_of(table, values, "table", "values")
        home, table = rows.take_table(table)
        result = self.index_put_(home.copy(home.asarray(table, "table")), keys, values, accumulate)
        return rows.deliver(home, result, self._backend)

    @traceable(inline=lambda *_, default=None, **__: default is not None)
    def index_select(self, table: Any, keys: Any, dim: int = 0, *, default: Any = None) -> Array:
        """Return the slices of `table` at the ids of `keys` along `dim`, whose axis the batch's shape replaces.

        Without `default`, it waits for the GPU and an unknown key is a `KeyError`. With it, it does not wait, and
        `default` stands for unknown keys and for ids past the table's end. Differentiable in `table`.

        >>> ix = ks.Indexer()
        >>> ids = ix.insert([70, 10])
        >>> ix.index_select(np.array([0.5, 1.5]), [10, 5], default=0.0).tolist()
        [1.5, 0.0]
        """
        default = columns.in_order_of(table, default, "table", "default")
        home, table = rows.take_table(table)
        dim = rows.as_axis(dim, table.ndim)
        ids = home.asarray(self.lookup(keys), "keys")
        if default is None:
            rows.require_known(home, ids, keys, self._key_shape, table.shape[dim])
        return rows.deliver(home, rows.select(home, table, ids, dim, default), self._backend)

    def __repr__(self) -> str:
        details = [f"evict={self._evict!r}"] if self._evict else []
        return self._describe(*details, *([f"min_idle={self._min_idle}"] if self._min_idle > 1 else []))

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings, contents = self._export_usage() if self._evict else ({}, {})
        return self._settings() | settings, {} if self._table is None else {"keys": self.keys(), **contents}

    @classmethod
    def _restore(cls, settings: dict[str, Any], contents: dict[str, Array], backend: Backend | None) -> Indexer:
        evicts = settings.get("evict") is not None
        options = "capacity", "grow", "key_dtype", "key_shape", *(["evict", "min_idle"] if evicts else [])
        restored = cls(**{name: settings[name] for name in options})
        if backend is not None:
            restored._settle(backend)
        if contents:
            expected = ["keys", "last_used", "uses"] if evicts else ["keys"]
            if backend is None or sorted(contents) != expected:
                raise ValueError(f"this saved Indexer should hold {expected}, got {sorted(contents)}")
            count = arguments.saved_length(backend, contents["keys"], "keys", restored._key, restored._key_shape)
            restored._refill(restored.insert, contents["keys"])
        else:
            restored._allocate_early()
        if evicts and len(restored) == (count if contents else 0):
            restored._restore_usage(settings["clock"], contents)
        restored._finish_restoring(settings, count if contents else 0)
        return restored
