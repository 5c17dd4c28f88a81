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
from keysift.core.typing import No, Yes
from keysift.hashing import arguments, rows
from keysift.hashing.geometry import Schema
from keysift.hashing.keyed import KeyedContainer
from keysift.hashing.ops import batch_shape
from keysift.hashing.table import Table
from keysift.hashing.tuning import CPU_FIRST_UNIQUE
from keysift.hashing.unique import assign_ids_alone, factorize


class IndexerKeywords(TypedDict, total=False):
    """The overloads of every indexer's `insert` share these keywords."""

    mask: Any


class Indexer(KeyedContainer):
    """Gives keys the ids 0, 1, 2, … in order of first appearance, so that they can index the rows of an array.

    A key is a number, or an array of `key_shape`. The first write settles what the arguments leave open. With
    `grow=True`, `capacity` is a hint. With `grow=False` it is exact: writes never wait for the GPU, and new keys that
    do not fit are turned away, which sets `overflowed`.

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
    ) -> None:
        super().__init__(capacity, grow, device, key_shape, key_dtype)
        self._allocate_early()

    def _schema(self, backend: Backend, key: DType) -> Schema:
        return Schema(key, self._key_shape, backend.index_dtype, None)

    def _insert_results(self, keys: Any, *_: Any, return_new: bool = False, **__: Any) -> list[Spec]:
        return [self._per_key(keys, INT64), *([self._per_key(keys, BOOL)] if return_new else [])]

    @overload
    def insert(self, keys: Any, *, return_new: No = False, **kw: Unpack[IndexerKeywords]) -> Array: ...
    @overload
    def insert(self, keys: Any, *, return_new: Yes, **kw: Unpack[IndexerKeywords]) -> tuple[Array, Array]: ...
    @overload
    def insert(self, keys: Any, *, return_new: bool, **kw: Unpack[IndexerKeywords]) -> Any: ...
    @traceable(_insert_results)
    def insert(self, keys: Any, *, mask: Any = None, return_new: bool = False) -> Array | tuple[Array, Array]:
        """Return the ids of `keys`, and give new keys theirs. Waits for the GPU only if the indexer may have to grow.

        Keys that are masked out or turned away get -1. With `return_new`, the result is `(ids, new)`, where `new` is
        true at the first occurrence of each key that this call added.

        >>> [part.tolist() for part in ks.Indexer().insert([8, 3, 8], return_new=True)]
        [[0, 1, 0], [True, True, False]]
        """
        self._begin_write()
        ids, new = self._assign_ids(self._backend_for(keys, "keys"), keys, mask, as_flag(return_new, "return_new"))
        return (ids, new) if return_new else ids

    def _starts_from_unique(self, backend: Backend, n: int) -> bool:
        """Says whether a first write must size the table. On the CPU, finding the distinct keys costs less than
        estimating their number and then looking up every key.
        """
        return self._table is None and self._grow and n > max(self._capacity, CPU_FIRST_UNIQUE) and not backend.on_gpu

    def _assign_ids(self, backend: Backend, keys: Any, mask: Any = None, return_new: bool = False) -> list[Array]:
        untyped = is_empty_list(keys)
        keys = arguments.take_keys(backend, keys, self._key, self._key_shape)
        batch = batch_shape(keys.shape, self._key_shape)
        mask = as_mask(backend, mask, batch)
        if untyped:
            return [backend.empty(batch, backend.index_dtype), backend.empty(batch, BOOL)]
        schema, n = self._schema(backend, backend.dtype(keys)), arguments.length_of_write(batch)
        if self._starts_from_unique(backend, n) and mask is None and not return_new:
            distinct, _, ids, _ = factorize(backend, schema, keys, return_inverse=True)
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
        return self._describe()

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return self._settings(), {} if self._table is None else {"keys": self.keys()}

    @classmethod
    def _restore(cls, settings: dict[str, Any], contents: dict[str, Array], backend: Backend | None) -> Indexer:
        restored = cls(**{name: settings[name] for name in ("capacity", "grow", "key_dtype", "key_shape")})
        if backend is not None:
            restored._settle(backend)
        if contents:
            if backend is None or set(contents) != {"keys"}:
                raise ValueError(f"a saved Indexer has keys alone, got {sorted(contents)}")
            count = arguments.saved_length(backend, contents["keys"], "keys", restored._key, restored._key_shape)
            restored._refill(restored.insert, contents["keys"])
        else:
            restored._allocate_early()
        restored._finish_restoring(settings, count if contents else 0)
        return restored
