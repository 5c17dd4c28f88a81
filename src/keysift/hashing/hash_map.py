"""A dict for batches of numbers."""

from __future__ import annotations

from typing import Any, Generic, TypedDict, overload

from typing_extensions import NamedTuple, Unpack

from keysift.backends import Array, Backend, as_dtype, as_flag, as_mask, columns, is_empty_list
from keysift.container import locked, traceable
from keysift.core.dtypes import BOOL, DType
from keysift.core.operation import Spec
from keysift.core.typing import A_co, No, Reduce, Yes
from keysift.hashing import arguments
from keysift.hashing.geometry import Schema
from keysift.hashing.keyed import KeyedContainer
from keysift.hashing.ops import batch_shape
from keysift.hashing.table import Table


class Found(NamedTuple, Generic[A_co]):
    """`HashMap.find` returns the values of its keys, and whether each key is present.

    >>> m = ks.HashMap()
    >>> m.insert([4], [40])
    >>> values, found = m.find([4, 5])
    """

    values: A_co
    found: A_co


class InsertKeywords(TypedDict, total=False):
    """The overloads of every map's `insert` share these keywords."""

    reduce: Reduce
    mask: Any


class HashMap(KeyedContainer):
    """Maps keys to values, a batch at a time, as a loop over the batch would on a `dict`.

    A key is a number, or an array of `key_shape`; a value is a number or an array. The first write settles what the
    arguments leave open. With `grow=True`, `capacity` is a hint. With `grow=False` it is exact: writes never wait for
    the GPU, and new keys that do not fit are turned away, which sets `overflowed`.

    >>> m = ks.HashMap()
    >>> m.insert([7, 3, 7], [1.0, 2.0, 3.0])
    >>> m.get([7, 3, 5]).tolist()
    [3.0, 2.0, nan]
    """

    _saved_as = "HashMap"
    _columns: columns.Names = ()

    def __init__(
        self,
        capacity: int | None = None,
        *,
        key_dtype: Any = None,
        value_dtype: Any = None,
        key_shape: tuple[int, ...] = (),
        value_shape: tuple[int, ...] | None = None,
        device: Any = None,
        grow: bool = True,
    ) -> None:
        super().__init__(capacity, grow, device, key_shape, key_dtype, value_dtype)
        self._value = None if value_dtype is None else as_dtype(value_dtype, "value_dtype")
        self._value_shape = None if value_shape is None else arguments.as_item_shape(value_shape, "value_shape")
        if self._value is not None:
            self._allocate_early()

    def _has_dtypes(self) -> bool:
        return self._key is not None and self._value is not None

    def _value_spec(self, keys: Any) -> Spec:
        return self._per_key(keys, self._value, self._value_shape or ())

    def _schema(self, backend: Backend, key: DType) -> Schema:
        return self._schema_of(backend, key, self._value or backend.index_dtype, self._value_shape or ())

    def _schema_of(self, backend: Backend, key: DType, value: DType, value_shape: tuple[int, ...]) -> Schema:
        # Only GPU kernels know compact slots. A JAX state has one shape on all devices, and users save it as it is.
        return Schema(key, self._key_shape, value, value_shape, backend.on_gpu and backend.library != "jax")

    @overload
    def insert(self, keys: Any, values: Any, *, return_won: No = False, **kw: Unpack[InsertKeywords]) -> None: ...
    @overload
    def insert(self, keys: Any, values: Any, *, return_won: Yes, **kw: Unpack[InsertKeywords]) -> Array: ...
    @overload
    def insert(self, keys: Any, values: Any, *, return_won: bool, **kw: Unpack[InsertKeywords]) -> Any: ...
    @traceable(lambda self, keys, *_, return_won=False, **__: [self._per_key(keys, BOOL)] if return_won else [])
    def insert(
        self, keys: Any, values: Any, *, reduce: Reduce = "last", mask: Any = None, return_won: bool = False
    ) -> Array | None:
        """Store `values` under `keys`, where `mask` is true. Waits for the GPU only if the map may have to grow.

        `values` is a scalar, or has the batch's shape followed by the value shape. `reduce` says what a key keeps of
        its old value and its new ones: the `"last"`, `"first"`, `"sum"`, `"min"` or `"max"`. With `return_won`, the
        result is true at the one entry per key whose value this call left in the map.

        >>> m = ks.HashMap()
        >>> m.insert([7, 7, 7], [5, 2, 2], reduce="min", return_won=True).tolist()
        [False, True, False]
        """
        self._begin_write()
        return_won = as_flag(return_won, "return_won")
        backend, untyped = self._backend_for(keys, "keys"), is_empty_list(keys)
        keys = arguments.take_keys(backend, keys, self._key, self._key_shape)
        batch = batch_shape(keys.shape, self._key_shape)
        mask = as_mask(backend, mask, batch)
        untyped_values = is_empty_list(values)
        source = arguments.take_source(backend, values, "values", self._value)
        value = self._value or backend.dtype(source[0])
        value_shape = arguments.value_shape_of(source[0], batch, () if untyped_values else self._value_shape)
        arguments.check_reduce(reduce, return_won, value, value_shape)
        names = self._columns
        if value_shape and source[0] is not values:
            names = columns.check_order(names, values, "values")
        if untyped or untyped_values:
            return backend.empty(batch, BOOL) if return_won else None

        schema = self._schema_of(backend, backend.dtype(keys), value, value_shape)
        table = self._table_for(backend, schema, keys, mask, arguments.length_of_write(batch))
        won = table.insert(keys, mask, source, reduce, return_won)
        self._adopt(table)
        self._value, self._value_shape, self._columns = value, value_shape, names
        return won

    @traceable(lambda self, keys, default=None: [self._value_spec(keys)])
    def get(self, keys: Any, default: Any = None) -> Array:
        """Return the values of `keys`. Does not wait for the GPU.

        A missing key gives `default` (a scalar, one value, or one for each key); without it, -1 for signed integers,
        all ones for unsigned ones, NaN for floats and False for bools.

        >>> m = ks.HashMap()
        >>> m.insert([4, 6], [40, 60])
        >>> m.get([6, 5], default=0).tolist()
        [60, 0]
        """
        table, keys, mask = self._queries(keys)
        backend = table.backend
        if self._value is None:
            if default is None:
                raise TypeError("get needs to know the value dtype: insert first, or give value_dtype or default")
            dtype = backend.dtype(arguments.take_source(backend, default, "default", None)[0])
            table = Table.create(backend, table.schema._replace(value=dtype), 0)
        if self._columns:
            columns.check_order(self._columns, default, "default")
        return table.lookup(keys, mask, arguments.take_default(backend, default, table.schema.value))[0]

    @traceable(lambda self, keys: [self._value_spec(keys), self._per_key(keys, BOOL)], lambda _, pair: Found(*pair))
    def find(self, keys: Any) -> Found:
        """Return the values of `keys`, as `get` gives them, and whether each is present. Does not wait for the GPU.

        >>> m = ks.HashMap()
        >>> m.insert([4, 6], [40, -1])
        >>> [part.tolist() for part in m.find([6, 5])]
        [[-1, -1], [True, False]]
        """
        table, keys, mask = self._queries(keys)
        return Found(
            *table.lookup(keys, mask, arguments.take_default(table.backend, None, table.schema.value), found=True)
        )

    @traceable(lambda self, keys: [self._per_key(keys, BOOL)])
    def contains(self, keys: Any) -> Array:
        """Return whether each key is present. Does not wait for the GPU.

        >>> ks.HashMap().contains([4]).tolist()
        [False]
        """
        table, keys, mask = self._queries(keys)
        return table.lookup(keys, mask, values=False, found=True)[1]

    @traceable(lambda *_, **__: [])
    def erase(self, keys: Any, *, mask: Any = None) -> None:
        """Remove `keys`, where `mask` is true; missing ones are ignored. Does not wait for the GPU.

        >>> m = ks.HashMap()
        >>> m.insert([4, 6], [40, 60])
        >>> m.erase([4, 5])
        >>> len(m)
        1
        """
        self._begin_write()
        table, keys, fits = self._queries(keys)
        batch = batch_shape(keys.shape, self._key_shape)
        arguments.length_of_write(batch)
        mask = as_mask(table.backend, mask, batch)
        if fits is not None:
            mask = fits if mask is None else table.backend.asarray(fits & mask, "mask")
        table.erase(keys, mask)

    @locked
    def items(self) -> tuple[Array, Array]:
        """Return all keys and their values, by ascending key. Waits for the GPU.

        >>> m = ks.HashMap()
        >>> m.insert([6, 4], [60, 40])
        >>> [part.tolist() for part in m.items()]
        [[4, 6], [40, 60]]
        """
        table = self._table or self._empty_table()
        return table.items(table.count())

    def __repr__(self) -> str:
        shape = [f"value_shape={self._value_shape}"] if self._value_shape else []
        return self._describe(f"value_dtype={self._value}", *shape)

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {**self._settings(), "value_dtype": self._value, "value_shape": self._value_shape}
        written = self._table is not None and self._value_shape is not None
        return settings, dict(zip(("keys", "values"), self.items(), strict=True)) if written else {}

    @classmethod
    def _restore(cls, settings: dict[str, Any], contents: dict[str, Array], backend: Backend | None) -> HashMap:
        names = "capacity", "grow", "key_dtype", "key_shape", "value_dtype", "value_shape"
        restored = cls(**{name: settings[name] for name in names})
        if backend is not None:
            restored._settle(backend)
        if contents:
            if backend is None or set(contents) != {"keys", "values"} or restored._value_shape is None:
                raise ValueError(f"a saved HashMap has keys, values and their shapes, got {sorted(contents)}")
            keys, values = contents["keys"], contents["values"]
            count = arguments.saved_length(backend, keys, "keys", restored._key, restored._key_shape)
            if arguments.saved_length(backend, values, "values", restored._value, restored._value_shape) != count:
                raise ValueError(f"there are {count} saved keys but {len(values)} values")
            restored._refill(restored.insert, keys, values)
        elif restored._value is not None:
            restored._allocate_early()
        restored._finish_restoring(settings, count if contents else 0)
        return restored
