"""Copies an entry of any size by its address, so that one kernel serves every dtype and shape."""

from __future__ import annotations

from keysift.cpu import jit
from keysift.cpu.intrinsics import copy_bytes


@jit.helper
def copy_entry(target: int, source: int, size: int) -> None:
    """A constant length makes a plain load and store."""
    if size == 4:
        copy_bytes(target, source, 4)
    elif size == 8:
        copy_bytes(target, source, 8)
    elif size == 1:
        copy_bytes(target, source, 1)
    elif size == 2:
        copy_bytes(target, source, 2)
    elif size == 16:
        copy_bytes(target, source, 16)
    else:
        copy_bytes(target, source, size)
