"""A table in some backend, and what can be done with it. It keeps nothing on the host that a write changes.

Arguments are arrays of the table's backend and dtypes, as arguments.py gives them.
"""

from __future__ import annotations

import math
import random
from typing import Any

from keysift.backends import Array, Backend
from keysift.core.dtypes import INT32, SIGNED, DType
from keysift.hashing import ops
from keysift.hashing.geometry import COUNT, OVERFLOWED, Geometry, Schema, for_writing

Source = tuple[Array | None, int]
"""An array, or `None` and the bits of one number."""

GROWTH = 1.8
"""Just after growing, the widest table of scalars takes 42 * GROWTH bytes an entry."""
_RANDOM = random.Random()
"""The system seeds it once, since a system call for each table would show in a small call."""


def draw_seed() -> int:
    """Each table hashes in its own way, so that no set of keys is slow in all of them. No result depends on it."""
    return _RANDOM.getrandbits(63)


class _Unnamed(int):
    """A number that stays out of a compiled call's name, so that all processes compile the same program."""

    def __repr__(self) -> str:
        return "unnamed"


_SEED_OF_PROCESS = _Unnamed(draw_seed())


def seed_for(backend: Backend) -> int:
    return _SEED_OF_PROCESS if backend.compiles_scalars else draw_seed()


class Table:
    def __init__(self, backend: Backend, geometry: Geometry, state: list[Array]) -> None:
        self.backend = backend
        self.geometry = geometry
        self.schema = geometry.schema
        self.state = state
        self._only_values = ops.LookupOptions(geometry, True, False)  # The most frequent call builds no options.

    @classmethod
    def create(cls, backend: Backend, schema: Schema, capacity: int, fixed: bool = False) -> Table:
        backend.native(schema.key), backend.native(schema.value)  # Raises if the library lacks one of them.
        geometry = for_writing(schema, capacity, fixed)
        table = cls(backend, geometry, [backend.empty((geometry.offsets.end // INT32.size,), INT32)])
        table.clear()
        return table

    # Calls that do not wait

    def clear(self) -> None:
        self.backend.update(ops.CLEAR, self.state, (), self.geometry, (seed_for(self.backend),))

    def lookup(
        self, keys: Array, mask: Array | None, default: Source = (None, -1), values: bool = True, found: bool = False
    ) -> list[Array]:
        """Values (or ids) and whether each key was found; `None` for the one not asked for."""
        inputs = self.state[0], keys, mask, default[0]
        options = self._only_values if values and not found else ops.LookupOptions(self.geometry, values, found)
        return self.backend.run(ops.LOOKUP, inputs, options, default[1:])

    def insert(self, keys: Array, mask: Array | None, values: Source, reduce: str, return_won: bool = False) -> Array:
        deterministic = reduce == "sum" and self.backend.is_deterministic()
        options = ops.InsertOptions(self.geometry, reduce, return_won, deterministic)
        return self.backend.update(ops.INSERT, self.state, (keys, mask, values[0]), options, values[1:])[0]

    def assign_ids(self, keys: Array, mask: Array | None, return_new: bool = False) -> list[Array]:
        """Returns the ids, and `new` or `None`."""
        options = ops.AssignIdsOptions(self.geometry, return_new)
        return self.backend.update(ops.ASSIGN_IDS, self.state, (keys, mask), options)

    def erase(self, keys: Array, mask: Array | None) -> None:
        self.backend.update(ops.ERASE, self.state, (keys, mask), self.geometry)

    def size(self) -> Array:
        return self.backend.copy(self._part(8 * COUNT, (), self.backend.index_dtype))

    def overflowed(self) -> Array:
        return (self._part(8 * OVERFLOWED, (1,), INT32) != 0).reshape(())

    def decode(self, ids: Array) -> Array:
        """`ids` have the index dtype."""
        return self.backend.run(ops.DECODE, (self.state[0], ids), self.geometry)[0]

    def _part(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view of the state."""
        size = math.prod(shape)
        words = self.state[0][offset // 4 : (offset + size * dtype.size + 3) // 4]
        return self.backend.view(words, dtype)[:size].reshape(shape)

    # Calls that wait, or that need the count

    def count(self) -> int:
        return int(self._part(8 * COUNT, (), self.backend.index_dtype))

    def key_rows(self, count: int) -> Array:
        """A view of the keys of a table with rows."""
        return self._part(self.geometry.offsets.keys, (count, *self.schema.key_shape), self.schema.key)

    def keys(self, count: int) -> Array:
        """Returns the stored keys in row order. The table must have rows."""
        return self.backend.copy(self.key_rows(count))

    def items(self, count: int) -> tuple[Array, Array]:
        """Returns the keys and their values, by ascending key."""
        backend, schema, options = self.backend, self.schema, ops.ListOptions(self.geometry, count)
        keys = self.key_rows(count) if schema.wide else backend.run(ops.LIST_KEYS, self.state, options)[0]
        if schema.wide or (schema.key_shape and not backend.on_gpu):
            keys = backend.select(
                keys, _lexicographic_order(backend, keys.reshape(count, schema.key_width), schema.key)
            )
        return keys, self.lookup(keys, None)[0]

    def rebuilt(self, geometry: Geometry) -> Table:
        """A copy in another geometry, which must have room."""
        options = ops.RehashOptions(self.geometry, geometry)
        return Table(self.backend, geometry, self.backend.run(ops.REHASH, self.state, options))

    def with_room(self, keys: Array, mask: Array | None, n: int, is_empty: bool) -> tuple[Table, int]:
        """This growing table, or a larger copy if `n` keys would not fit; and a bound on its count once they are in.

        A table that `is_empty` waits once less, and needs no rehash.
        """
        options = ops.EstimateOptions(self.geometry, self.backend.index_dtype)
        estimate = int(self.backend.run(ops.ESTIMATE_SIZE, (*self.state, keys, mask), options)[0])
        if estimate >= 0:
            return self, estimate
        if ~estimate <= self.geometry.capacity:
            return self, self.geometry.rows
        count = 0 if is_empty else self.count()
        capacity = math.ceil(max(GROWTH * count, min(count + n, 1.1 * ~estimate)))
        if count:
            grown = self.rebuilt(for_writing(self.schema, capacity, fixed=False))
        else:
            grown = Table.create(self.backend, self.schema, capacity)
        return grown, min(count + n, grown.geometry.rows)


def _lexicographic_order(backend: Backend, keys: Array, dtype: DType) -> Array:
    """The order of rows of stored keys, whose zeros and NaNs are all positive."""
    signed = SIGNED[dtype.size]
    columns: Any = backend.view(keys, signed)
    if dtype.is_float:
        columns = backend.where(columns < 0, columns ^ int(signed.highest), columns)
    elif dtype.kind == "u":
        columns = columns ^ int(signed.lowest)
    order = backend.argsort(columns[:, -1])
    for column in reversed(range(keys.shape[1] - 1)):
        order = backend.select(order, backend.argsort(backend.select(columns[:, column], order)))
    return order
