"""Copies between a queue's records and the rows of the caller's arrays. Addresses let one kernel serve any pytree."""

from __future__ import annotations

import numpy as np

from keysift.backends import Array
from keysift.cpu import jit
from keysift.cpu.entries import copy_entry

_BLOCK = 256  # This many records stay in the cache from one field to the next.


@jit.helper
def move_records(records: int, fields: Array, slots: Array, rows: Array, count: int, inward: bool) -> None:
    """A row of `fields` is an array's address, its bytes for an entry, their offset in a record, and its length."""
    for first in range(0, count, _BLOCK):
        for field in range(len(fields)):
            array, size, offset, stride = fields[field, 0], fields[field, 1], fields[field, 2], fields[field, 3]
            for i in range(first, min(first + _BLOCK, count)):
                inside, outside = records + slots[np.uint64(i)] * stride + offset, array + rows[np.uint64(i)] * size
                target, source = (inside, outside) if inward else (outside, inside)
                copy_entry(target, source, size)
