"""Copies between a queue's records and the rows of the caller's arrays. Addresses let one kernel serve any pytree."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from keysift.arrays import Array
from keysift.runtime import jit

_BLOCK = 256  # So few records that they stay in the cache from one field to the next.


@intrinsic
def _copy(typing: Any, target: Any, source: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@jit.helper
def move_records(records: int, fields: Array, slots: Array, rows: Array, count: int, inward: bool) -> None:
    """A row of `fields` is an array's address, its bytes for an entry, their offset in a record, and its length."""
    for first in range(0, count, _BLOCK):
        for field in range(len(fields)):
            array, size, offset, stride = fields[field, 0], fields[field, 1], fields[field, 2], fields[field, 3]
            for i in range(first, min(first + _BLOCK, count)):
                inside, outside = records + slots[i] * stride + offset, array + rows[i] * size
                target, source = (inside, outside) if inward else (outside, inside)
                # A constant length makes a plain load and store.
                if size == 4:
                    _copy(target, source, 4)
                elif size == 8:
                    _copy(target, source, 8)
                elif size == 16:
                    _copy(target, source, 16)
                else:
                    _copy(target, source, size)
