"""The operations on a table. The first input of each is the table's array; the first option is its geometry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keysift.core.dtypes import BOOL, INT32
from keysift.core.operation import Operation, Spec
from keysift.hashing.geometry import as_geometry

Results = list[Spec | None]
LONGEST_WRITE = 2**32 - 2
"""A mark holds a position in 32 bits."""


def batch_shape(shape: tuple[int, ...], key_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `keys` without the axes of one key."""
    axes = len(shape) - len(key_shape)
    if axes < 0 or tuple(shape[axes:]) != key_shape:
        raise ValueError(f"keys must end in the key shape {key_shape}, got shape {tuple(shape)}")
    return tuple(shape[:axes])


def _batch_of(geometry: Any, keys: Spec) -> tuple[int, ...]:
    return batch_shape(keys.shape, as_geometry(geometry).schema.key_shape)


def _no_results(*arguments: Any) -> Results:
    return []


def _lookup_results(options: Any, table: Spec, keys: Spec, mask: Spec | None, default: Spec | None) -> Results:
    geometry, wants_values, wants_found = options
    schema, batch = as_geometry(geometry).schema, _batch_of(geometry, keys)
    values = Spec((*batch, *(schema.value_shape or ())), schema.value)
    if default is not None and default.shape not in ((), schema.value_shape, values.shape):
        raise ValueError(
            f"default must be a scalar, one value {schema.value_shape} or one for each key {values.shape}, "
            f"got shape {default.shape}"
        )
    return [values if wants_values else None, Spec(batch, BOOL) if wants_found else None]


def _insert_results(options: Any, table: Spec, keys: Spec, mask: Spec | None, values: Spec | None) -> Results:
    geometry, _reduce, wants_won, _ordered = options
    return [Spec(_batch_of(geometry, keys), BOOL) if wants_won else None]


def _number_results(options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Results:
    geometry, wants_new = options
    batch = _batch_of(geometry, keys)
    return [Spec(batch, as_geometry(geometry).schema.value), Spec(batch, BOOL) if wants_new else None]


def _foresee_results(options: Any, table: Spec, keys: Spec, mask: Spec | None) -> Results:
    _geometry, index_dtype = options
    return [Spec((), index_dtype)]


def _rebuild_results(options: Any, table: Spec) -> Results:
    _old, new = options
    return [Spec((as_geometry(new).offsets.end // INT32.size,), INT32)]


def _list_results(options: Any, table: Spec) -> Results:
    geometry, count = options
    schema = as_geometry(geometry).schema
    return [Spec((count, *schema.key_shape), schema.key)]


def _operation(name: str, results: Callable[..., Results]) -> Operation:
    return Operation(
        f"table_{name}", results, cpu=f"keysift.hashing.cpu:{name}", cuda=f"keysift.hashing.cuda:plan_{name}"
    )


CLEAR = _operation("clear", _no_results)
"""Scalar: the new seed."""
LOOKUP = _operation("lookup", _lookup_results)
"""Scalar: the bits of the default, if that is no array."""
INSERT = _operation("insert", _insert_results)
"""Scalar: the bits of the value, if that is no array."""
NUMBER = _operation("number", _number_results)
ERASE = _operation("erase", _no_results)
FORESEE = _operation("foresee", _foresee_results)
"""The count plus the batch's length, if that is within the capacity; else `~estimate` of the count after the write."""
REBUILD = _operation("rebuild", _rebuild_results)
LIST = _operation("list_keys", _list_results)
"""Of keys that are not wide. Ascending, unless they have a shape and are in host memory."""
