"""A table in some place, and what can be done with it. It keeps nothing on the host that a write changes.

Arguments are arrays of the table's place and dtypes, as arguments.py gives them.
"""

from __future__ import annotations

import math
import os
from typing import Any

from keysift.arrays import Array, Place
from keysift.core.dtypes import INT32, SIGNED, DType
from keysift.hashing import operations
from keysift.hashing.geometry import COUNT, OVERFLOWED, Geometry, Schema, for_writing

Source = tuple[Array | None, int]
"""An array, or `None` and the bits of one number."""

GROWTH = 1.8
"""Just after growing, the widest table of scalars takes 42 * GROWTH bytes an entry."""


def draw_seed() -> int:
    """Each table hashes in its own way, so that no set of keys is slow in all of them. No result depends on it."""
    return int.from_bytes(os.urandom(8), "little", signed=True)


class _Unnamed(int):
    """A number that stays out of a compiled call's name, so that all processes compile the same program."""

    def __repr__(self) -> str:
        return "unnamed"


_SEED_OF_PROCESS = _Unnamed(draw_seed())


class Table:
    def __init__(self, place: Place, geometry: Geometry, state: list[Array]) -> None:
        self.place = place
        self.geometry = geometry
        self.schema = geometry.schema
        self.state = state

    @classmethod
    def create(cls, place: Place, schema: Schema, capacity: int, fixed: bool = False) -> Table:
        place.native(schema.key), place.native(schema.value)  # Raises if the library lacks one of them.
        geometry = for_writing(schema, capacity, fixed)
        table = cls(place, geometry, [place.empty((geometry.offsets.end // INT32.size,), INT32)])
        table.clear()
        return table

    # Calls that do not wait

    def clear(self) -> None:
        seed = _SEED_OF_PROCESS if self.place.compiles_scalars else draw_seed()
        self.place.update(operations.CLEAR, self.state, (), (self.geometry,), (seed,))

    def lookup(
        self, keys: Array, mask: Array | None, default: Source = (None, -1), values: bool = True, found: bool = False
    ) -> list[Array]:
        """Values (or ids) and whether each key was found; `None` for the one not asked for."""
        inputs = self.state[0], keys, mask, default[0]
        return self.place.run(operations.LOOKUP, inputs, (self.geometry, values, found), default[1:])

    def insert(self, keys: Array, mask: Array | None, values: Source, reduce: str, return_won: bool = False) -> Array:
        options = self.geometry, reduce, return_won, reduce == "sum" and self.place.is_deterministic()
        return self.place.update(operations.INSERT, self.state, (keys, mask, values[0]), options, values[1:])[0]

    def number(self, keys: Array, mask: Array | None, return_new: bool = False) -> list[Array]:
        """Ids, and `new` or `None`."""
        return self.place.update(operations.NUMBER, self.state, (keys, mask), (self.geometry, return_new))

    def erase(self, keys: Array, mask: Array | None) -> None:
        self.place.update(operations.ERASE, self.state, (keys, mask), (self.geometry,))

    def size(self) -> Array:
        return self.place.copy(self._part(8 * COUNT, (), self.place.index_dtype))

    def overflowed(self) -> Array:
        return (self._part(8 * OVERFLOWED, (1,), INT32) != 0).reshape(())

    def decode(self, ids: Array) -> Array:
        """`ids` have the index dtype."""
        place, key_shape = self.place, self.schema.key_shape
        flat = ids.reshape(-1)
        valid = (flat >= 0) & (flat < self._part(8 * COUNT, (), place.index_dtype))
        stored = self.key_rows(max(1, self.geometry.rows))
        keys = place.select(stored, place.where(valid, flat, place.full((), 0, place.index_dtype)))
        zero = place.full((), 0, self.schema.key)
        return place.where(valid.reshape(-1, *[1] * len(key_shape)), keys, zero).reshape((*ids.shape, *key_shape))

    def _part(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view of the state."""
        size = math.prod(shape)
        words = self.state[0][offset // 4 : (offset + size * dtype.size + 3) // 4]
        return self.place.view(words, dtype)[:size].reshape(shape)

    # Calls that wait, or that need the count

    def count(self) -> int:
        return int(self._part(8 * COUNT, (), self.place.index_dtype))

    def key_rows(self, count: int) -> Array:
        """A view of the keys of a table with rows."""
        return self._part(self.geometry.offsets.keys, (count, *self.schema.key_shape), self.schema.key)

    def keys(self, count: int) -> Array:
        """Of a table with rows, by row."""
        return self.place.copy(self.key_rows(count))

    def items(self, count: int) -> tuple[Array, Array]:
        """By ascending key."""
        place, schema = self.place, self.schema
        keys = (
            self.key_rows(count) if schema.wide else place.run(operations.LIST, self.state, (self.geometry, count))[0]
        )
        if schema.wide or (schema.key_shape and not place.on_gpu):
            keys = place.select(keys, _lexicographic_order(place, keys.reshape(count, schema.key_width), schema.key))
        return keys, self.lookup(keys, None)[0]

    def rebuilt(self, geometry: Geometry) -> Table:
        """A copy in another geometry, which must have room."""
        return Table(self.place, geometry, self.place.run(operations.REBUILD, self.state, (self.geometry, geometry)))

    def with_room(self, keys: Array, mask: Array | None, n: int) -> tuple[Table, int]:
        """This growing table, or a larger copy if `n` keys would not fit; and a bound on its count once they are in."""
        options = self.geometry, self.place.index_dtype
        foreseen = int(self.place.run(operations.FORESEE, (*self.state, keys, mask), options)[0])
        if foreseen >= 0:
            return self, foreseen
        if ~foreseen <= self.geometry.capacity:
            return self, self.geometry.rows
        count = self.count()
        capacity = max(GROWTH * count, min(count + n, 1.1 * ~foreseen))
        grown = self.rebuilt(for_writing(self.schema, math.ceil(capacity), fixed=False))
        return grown, min(count + n, grown.geometry.rows)


def _lexicographic_order(place: Place, keys: Array, dtype: DType) -> Array:
    """The order of rows of stored keys, whose zeros and NaNs are all positive."""
    signed = SIGNED[dtype.size]
    columns: Any = place.view(keys, signed)
    if dtype.is_float:
        columns = place.where(columns < 0, columns ^ int(signed.highest), columns)
    elif dtype.kind == "u":
        columns = columns ^ int(signed.lowest)
    order = place.argsort(columns[:, -1])
    for column in reversed(range(keys.shape[1] - 1)):
        order = place.select(order, place.argsort(place.select(columns[:, column], order)))
    return order
