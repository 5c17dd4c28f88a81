"""Reads and writes the rows of a user's array by id, through the array's own library so that gradients flow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from keysift.backends import Array, Backend, as_integer, backend_of, is_literal
from keysift.core.dtypes import BOOL
from keysift.hashing.geometry import Schema
from keysift.hashing.table import Table


def take_table(table: Any) -> tuple[Backend, Array]:
    """The table stays in its own backend. An array is not made contiguous: that would copy all its rows."""
    backend = backend_of(table, "table")
    table = backend.plain(table, "table")
    if table.ndim == 0:
        raise ValueError("table must have rows, got a 0-d array")
    return backend, table


def backend_of_writable(table: Any) -> Backend:
    """Raises now whatever writing to the table would raise later."""
    backend = backend_of(table, "table")
    if not backend.is_array(table):
        raise TypeError(f"table must be an array, to be changed in place, got {type(table).__name__}; use index_put")
    take_table(table)
    nothing = backend.empty((0, *table.shape[1:]), backend.dtype(table))
    backend.put_rows(table, backend.empty((0,), backend.index_dtype), nothing, False)
    return backend


def deliver(home: Backend, result: Array, backend: Backend | None) -> Array:
    """A result in the indexer's backend, unless moving it there would lose its gradient."""
    if backend is None or (backend.library != home.library and home.tracks_gradient(result)):
        return result
    return backend.asarray(result, "table")


def as_axis(dim: Any, ndim: int) -> int:
    axis = as_integer(dim, "dim")
    if not -ndim <= axis < ndim:
        raise ValueError(f"dim must be from {-ndim} to {ndim - 1} for a table of {ndim} axes, got {axis}")
    return axis % ndim


def _take_broadcastable(backend: Backend, table: Array, value: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = backend.asarray(value, name, backend.dtype(table))
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(given not in (1, wanted) for given, wanted in pairs):
        raise ValueError(f"{name} must broadcast to shape {shape}, got shape {tuple(array.shape)}")
    return array


def take_values(backend: Backend, table: Array, values: Any, batch: tuple[int, ...]) -> Array:
    """One row for each key, flat."""
    row = tuple(table.shape[1:])
    values = _take_broadcastable(backend, table, values, "values", batch + row)
    return backend.broadcast(values, batch + row).reshape(math.prod(batch), *row)


def put(backend: Backend, table: Array, ids: Array, values: Array, accumulate: bool) -> Array:
    ids = backend.asarray(ids, "keys").reshape(-1)
    kept = ids >= 0
    if not accumulate:
        latest = Table.create(backend, Schema(backend.index_dtype, (), BOOL, ()), min(len(ids), len(table)))
        kept = latest.insert(ids, kept, (None, 0), "last", return_won=True)
    positions = backend.nonzero(kept)
    return backend.put_rows(table, backend.select(ids, positions), backend.select(values, positions), accumulate)


def require_known(backend: Backend, ids: Array, keys: Any, key_shape: tuple[int, ...], rows: int) -> None:
    flat = ids.reshape(-1)
    if not ((flat < 0) | (flat >= rows)).any():
        return
    unknown = backend.nonzero(flat < 0)
    if len(unknown) == 0:
        raise ValueError(f"table must have {int(flat.max()) + 1} rows for the ids of these keys, got {rows}")
    given = np.asarray(keys, dtype=object) if is_literal(keys) else backend_of(keys, "keys").asarray(keys, "keys")
    first = int(unknown[0])
    key = given.reshape(-1, *key_shape)[first : first + 1].tolist()[0]
    raise KeyError(f"key {key} is unknown ({len(unknown)} of {len(flat)} are); insert it first, or pass default")


def select(backend: Backend, table: Array, ids: Array, axis: int, default: Any) -> Array:
    """Without a `default`, every id must be valid."""
    before, rows, after = tuple(table.shape[:axis]), table.shape[axis], tuple(table.shape[axis + 1 :])
    shape, flat = (*before, *ids.shape, *after), ids.reshape(-1)
    if default is None:
        return backend.select(table, flat, axis).reshape(shape)
    default = _take_broadcastable(backend, table, default, "default", shape)
    if rows == 0:
        return backend.copy(backend.broadcast(default, shape))
    valid = (flat >= 0) & (flat < rows)
    chosen = backend.select(table, backend.where(valid, flat, backend.full((), 0, backend.dtype(flat))), axis)
    chosen = backend.asarray(chosen, "table").reshape(shape)  # Masked entries would be lost below.
    return backend.where(valid.reshape((*ids.shape, *[1] * len(after))), chosen, default)
