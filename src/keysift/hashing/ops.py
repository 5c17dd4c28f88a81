"""The operations on a table. The first input of each is the table's array. Its options are, or hold, the geometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keysift.core.dtypes import BOOL, INT32, DType
from keysift.core.operation import Folded, Operation, Spec
from keysift.hashing.geometry import Geometry, Schema

Results = list[Spec | None]
LONGEST_WRITE = 2**32 - 2
"""A mark holds a position in 32 bits."""


class LookupOptions(NamedTuple):
    geometry: Geometry
    return_values: bool
    return_found: bool


class InsertOptions(NamedTuple):
    geometry: Geometry
    reduce: str
    return_won: bool
    deterministic: bool  # Floats are then added in the batch's order.


class AssignIdsOptions(NamedTuple):
    geometry: Geometry
    return_new: bool


class EstimateOptions(NamedTuple):
    geometry: Geometry
    index_dtype: DType


class RehashOptions(NamedTuple):
    old: Geometry
    new: Geometry


class ListOptions(NamedTuple):
    geometry: Geometry
    length: int


class UniqueOptions(NamedTuple):
    schema: Schema  # It is that of an indexer of these keys.
    return_index: bool
    return_inverse: bool
    return_counts: bool
    trial: int = 0
    """Unless it is 0, the CPU gives up if new keys keep coming after so many positions. It then counts -1 keys."""


def batch_shape(shape: tuple[int, ...], key_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of `keys` without the axes of one key."""
    axes = len(shape) - len(key_shape)
    if axes < 0 or tuple(shape[axes:]) != key_shape:
        raise ValueError(f"keys must end in the key shape {key_shape}, got shape {tuple(shape)}")
    return tuple(shape[:axes])


def _no_results(*arguments: Any) -> Results:
    return []


def _lookup_results(
    options: LookupOptions, table: Spec, keys: Spec, mask: Spec | None, default: Spec | None
) -> Results:
    schema = options.geometry.schema
    batch = batch_shape(keys.shape, schema.key_shape)
    values = Spec((*batch, *(schema.value_shape or ())), schema.value)
    if default is not None and default.shape not in ((), schema.value_shape, values.shape):
        raise ValueError(
            f"default must be a scalar, one value {schema.value_shape} or one for each key {values.shape}, "
            f"got shape {default.shape}"
        )
    return [values if options.return_values else None, Spec(batch, BOOL) if options.return_found else None]


def _fold_lookup(options: LookupOptions, table: Spec, keys: Spec, mask: Spec | None, default: Spec | None) -> Folded:
    is_shared = default is None or default.shape in ((), options.geometry.schema.value_shape)
    return Folded(options, [None, keys.shape, mask and mask.shape, None if is_shared else default and default.shape])


def _decode_results(geometry: Geometry, table: Spec, ids: Spec) -> Results:
    return [Spec((*ids.shape, *geometry.schema.key_shape), geometry.schema.key)]


def _fold_decode(geometry: Geometry, table: Spec, ids: Spec) -> Folded:
    return Folded(geometry, [None, ids.shape])


def _insert_results(options: InsertOptions, table: Spec, keys: Spec, mask: Spec | None, values: Spec | None) -> Results:
    return [Spec(batch_shape(keys.shape, options.geometry.schema.key_shape), BOOL) if options.return_won else None]


def _ids_results(options: AssignIdsOptions, table: Spec, keys: Spec, mask: Spec | None) -> Results:
    batch = batch_shape(keys.shape, options.geometry.schema.key_shape)
    return [Spec(batch, options.geometry.schema.value), Spec(batch, BOOL) if options.return_new else None]


def _estimate_results(options: EstimateOptions, table: Spec, keys: Spec, mask: Spec | None) -> Results:
    return [Spec((), options.index_dtype)]


def _rehash_results(options: RehashOptions, table: Spec) -> Results:
    return [Spec((options.new.offsets.end // INT32.size,), INT32)]


def _list_results(options: ListOptions, table: Spec) -> Results:
    return [Spec((options.length, *options.geometry.schema.key_shape), options.geometry.schema.key)]


def _unique_results(options: UniqueOptions, keys: Spec) -> Results:
    schema, batch = options.schema, batch_shape(keys.shape, options.schema.key_shape)
    most = min(math.prod(batch), 256 ** min(8, schema.key_width * schema.key.size))
    of_keys, inverse = Spec((most,), schema.value), Spec(batch, schema.value)
    asked = [spec if wanted else None for spec, wanted in zip((of_keys, inverse, of_keys), options[1:4], strict=True)]
    return [Spec((most, *schema.key_shape), schema.key), *asked, Spec((), schema.value)]


def _operation(name: str, results: Callable[..., Results], scalars: int = 0, fold: Any = None) -> Operation:
    cpu, cuda = f"keysift.hashing.cpu.launchers:{name}", f"keysift.hashing.cuda.planners:plan_{name}"
    return Operation(f"table_{name}", results, cpu=cpu, cuda=cuda, scalars=scalars, fold=fold)


CLEAR = _operation("clear", _no_results, scalars=1)
"""The scalar is the new seed."""
LOOKUP = _operation("lookup", _lookup_results, scalars=1, fold=_fold_lookup)
"""The scalar has the bits of the default, if that is no array."""
DECODE = _operation("decode", _decode_results, fold=_fold_decode)
INSERT = _operation("insert", _insert_results, scalars=1)
"""The scalar has the bits of the value, if that is no array."""
ASSIGN_IDS = _operation("assign_ids", _ids_results)
ERASE = _operation("erase", _no_results)
ESTIMATE_SIZE = _operation("estimate_size", _estimate_results)
"""Gives the count plus the batch's length if that is within the capacity, else `~estimate` of the count afterwards."""
REHASH = _operation("rehash", _rehash_results)
LIST_KEYS = _operation("list_keys", _list_results)
"""Lists keys that are not wide. They ascend, unless they have a shape and are in host memory."""
UNIQUE = Operation(
    "unique", _unique_results, cpu="keysift.hashing.cpu.unique:unique", cuda="keysift.hashing.cuda.unique:plan_unique",
    scalars=1,
)  # fmt: skip
"""Needs no table, and its scalar is the seed. Gives the keys, index, inverse and counts, with room for as many keys as
can be distinct, and then how many are."""
