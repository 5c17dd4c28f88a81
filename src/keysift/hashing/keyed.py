"""HashMap and Indexer share this base class. Its table appears with the first write, grows, and freezes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from keysift.backends import Array, Backend, as_count, as_dtype, backend_on
from keysift.backends.literals import shape_of
from keysift.container import Container, locked, traceable
from keysift.core.dtypes import BOOL, INT32, INT64, DType
from keysift.core.operation import Spec
from keysift.errors import FrozenError
from keysift.hashing.arguments import as_item_shape, dtype_of_queries, require_storable, take_queries
from keysift.hashing.geometry import OVERFLOWED, Schema, for_reading, for_writing
from keysift.hashing.table import Table

_RESTORED_AT_ONCE = 1 << 20


class KeyedContainer(Container):
    def __init__(self, capacity: int | None, grow: bool, device: Any, key_shape: Any, key_dtype: Any, *dtypes: Any):
        super().__init__(capacity, grow, device, key_dtype, *dtypes)
        self._key = None if key_dtype is None else as_dtype(key_dtype, "key_dtype")
        if self._key is not None:
            require_storable(self._key, "key_dtype")
        self._key_shape = as_item_shape(key_shape, "key_shape")
        self._table: Table | None = None
        self._bound = 0
        """A growing table holds at most this many entries. The host knows the bound without waiting."""
        self._frozen = False

    # For subclasses

    @abstractmethod
    def _schema(self, backend: Backend, key: DType) -> Schema:
        """Returns the dtypes and shapes that are settled so far, with a guess for the rest."""

    def _has_dtypes(self) -> bool:
        return self._key is not None

    def _per_key(self, keys: Any, dtype: Any, item_shape: tuple[int, ...] = ()) -> Spec:
        """Returns the spec of a result that has one item for each of `keys`, as the caller gave them."""
        shape = shape_of(keys)
        is_empty_list = isinstance(keys, (list, tuple, range)) and not keys
        return Spec((*(shape if is_empty_list else shape[: len(shape) - len(self._key_shape)]), *item_shape), dtype)

    def _allocate_early(self) -> None:
        """Allocates the table if the backend and key dtype are known, so that the first write can be captured."""
        if self._backend is not None and self._key is not None:
            self._table = Table.create(
                self._backend, self._schema(self._backend, self._key), self._capacity, not self._grow
            )

    def _begin_write(self) -> None:
        if self._frozen:
            raise FrozenError(f"this {type(self).__name__} is frozen; call unfreeze() before writing to it")
        self._refuse_capture()

    def _table_for(self, backend: Backend, schema: Schema, keys: Array, mask: Array | None, n: int) -> Table:
        """Returns a table with room for `n` more keys. The caller passes it to `_adopt` once the write succeeds."""
        table = self._table
        if table is None or table.schema != schema:
            if backend.is_capturing():
                raise RuntimeError(
                    f"the first write to this {type(self).__name__} allocates it, and so cannot be captured; "
                    "give the constructor the device, dtypes and shapes, or write once before capturing"
                )
            table = Table.create(backend, schema, self._capacity, not self._grow)
        if self._grow and self._bound + n <= table.geometry.capacity:
            self._bound += n
        elif self._grow:
            is_mine = table is self._table
            table, self._bound = table.with_room(keys, mask, n, is_empty=self._bound == 0)
            if is_mine:
                self._table = table
        return table

    def _adopt(self, table: Table) -> None:
        if table is not self._table:
            self._table, self._key = table, table.schema.key
            self._settle(table.backend)

    def _queries(self, keys: Any) -> tuple[Table, Array, Array | None]:
        """Returns the table to read, the keys in its dtype, and a mask of those that it could hold."""
        table = self._table
        if table is None:
            backend = self._backend_for(keys, "keys")
            key = self._key or dtype_of_queries(backend, keys, self._key_shape)
            table = self._empty_table(backend, key)
        return table, *take_queries(table.backend, keys, table.schema.key, self._key_shape)

    def _empty_table(self, backend: Backend | None = None, key: DType | None = None) -> Table:
        """Returns an empty table that answers reads before the first write."""
        backend = backend or self._idle_backend()
        return Table.create(backend, self._schema(backend, key or self._key or backend.index_dtype), 0)

    def _idle_backend(self) -> Backend:
        return self._backend or backend_on(self._library, "cpu")

    def _arrays(self) -> Sequence[Array]:
        return self._table.state if self._table else ()

    def _allocate_in(self, backend: Backend) -> None:
        self._settle(backend)
        self._allocate_early()

    def _rebind(self, backend: Backend, state: list[Array]) -> None:
        assert self._table is not None
        self._table = Table(backend, self._table.geometry, state)

    def _signature(self) -> tuple[Any, ...]:
        return self._table and self._table.geometry, self._capacity

    def _settings(self) -> dict[str, Any]:
        return {
            "capacity": self._capacity,
            "grow": self._grow,
            "key_dtype": self._key,
            "key_shape": self._key_shape,
            "frozen": self._frozen,
            "overflowed": bool(self.overflowed),
        }

    def _refill(self, insert: Callable[..., Any], *arrays: Array) -> None:
        """Inserts saved entries in slices, so that their workspace stays small beside them."""
        count, capacity = len(arrays[0]), self._capacity
        if self._grow:
            self._capacity = max(capacity, count)
        for start in range(0, max(count, 1), _RESTORED_AT_ONCE):
            insert(*(array[start : start + _RESTORED_AT_ONCE] for array in arrays))
        self._capacity = capacity

    def _finish_restoring(self, settings: dict[str, Any], count: int) -> None:
        """Checks the count of the restored entries, and restores `overflowed` and `frozen`."""
        if len(self) != count:
            raise ValueError(f"of {count} saved keys only {len(self)} are distinct and within the capacity")
        if settings["overflowed"]:
            if self._table is None or self._grow:
                raise ValueError("only a fixed container that was written to can have overflowed")
            backend, state = self._table.backend, self._table.state
            word = backend.asarray([2 * OVERFLOWED], "overflowed", backend.index_dtype)
            state[0] = backend.put_rows(state[0], word, backend.full((1,), 1, INT32), False)
        if settings["frozen"]:
            self.freeze()

    @locked
    def _describe(self, *details: str) -> str:
        fields = [
            f"size={len(self)}",
            f"capacity={self.capacity}",
            f"key_dtype={self._key}",
            *([f"key_shape={self._key_shape}"] if self._key_shape else []),
            *details,
            f"device={None if self.device is None else str(self.device)!r}",
            *([] if self._grow else ["grow=False"]),
            *(["overflowed=True"] if self.overflowed else []),
            *(["frozen=True"] if self._frozen else []),
        ]
        return f"{type(self).__name__}({', '.join(fields)})"

    # For users

    @property
    @traceable(lambda self: [Spec((), INT64)])
    def size(self) -> Array:
        """The number of entries, as a new 0-d array. Does not wait for the GPU."""
        if self._table is None:
            return (backend := self._idle_backend()).full((), 0, backend.index_dtype)
        return self._table.size()

    @locked
    def __len__(self) -> int:
        """The number of entries. Waits for the GPU."""
        self._bound = self._table.count() if self._table else 0
        return self._bound

    @property
    @traceable(lambda self: [Spec((), BOOL)])
    def overflowed(self) -> Array:
        """Whether a key was turned away since the last `clear`, as a new 0-d array. Does not wait for the GPU."""
        return self._idle_backend().full((), False, BOOL) if self._table is None else self._table.overflowed()

    @property
    def capacity(self) -> int:
        """How many entries fit: exactly with `grow=False`, else before the next growth. Does not wait for the GPU."""
        return self._room() if self._grow else self._capacity

    @locked
    def _room(self) -> int:
        if self._table is None:
            return self._capacity
        return max(self._capacity if self._frozen else self._table.geometry.capacity, self._bound)

    @property
    def frozen(self) -> bool:
        """Whether `freeze` is in force. Does not wait for the GPU."""
        return self._frozen

    @locked
    def reserve(self, n: int) -> None:
        """Make room for `n` entries in all; with `grow=False`, raise the capacity to `n`. May wait for the GPU.

        >>> ix = ks.Indexer(2, grow=False)
        >>> ix.reserve(100)
        >>> ix.capacity
        100
        """
        n = as_count(n, "n")
        self._begin_write()
        self._refuse_moving("reserve")
        table = self._table
        if self._grow:
            self._bound = len(self)  # With an exact bound, writes within `n` do not wait.
        if table is not None and n > (table.geometry.capacity if self._grow else self._capacity):
            self._table = table.rebuilt(for_writing(table.schema, max(n, self._bound), not self._grow))
        self._capacity = max(self._capacity, n)

    @traceable(lambda *_, **__: [])
    def clear(self) -> None:
        """Remove all entries and reset `overflowed`; keep the memory and the dtypes. Does not wait for the GPU."""
        self._begin_write()
        if self._table is not None:
            self._table.clear()
        self._bound = 0

    @locked
    def freeze(self) -> None:
        """Repack the table for reading. Until `unfreeze`, a write raises `FrozenError`. Waits for the GPU.

        >>> ix = ks.Indexer()
        >>> ids = ix.insert([70, 10])
        >>> ix.freeze()
        >>> ix.frozen, ix.lookup([10, 5]).tolist()
        (True, [1, -1])
        """
        if self._table is not None and not self._frozen:
            self._refuse_moving("freeze")
            self._bound = self._table.count()
            self._table = self._table.rebuilt(for_reading(self._table.schema, self._bound))
        self._frozen = True

    @locked
    def unfreeze(self) -> None:
        """Allow writes again. May wait for the GPU."""
        if self._table is not None and self._frozen:
            self._refuse_moving("unfreeze")
            capacity = max(self._capacity, self._bound)
            self._table = self._table.rebuilt(for_writing(self._table.schema, capacity, not self._grow))
        self._frozen = False

    def _refuse_moving(self, name: str) -> None:
        if self._backend is not None and self._backend.is_capturing():
            raise RuntimeError(f"{name} moves the table, and so cannot be captured; call it before capturing")
