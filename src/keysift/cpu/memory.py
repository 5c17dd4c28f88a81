"""Loads and stores by address and by a width known only at run time, so that one CPU kernel serves every dtype."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from keysift.cpu import jit
from keysift.cpu.intrinsics import copy_bytes, zero_bytes

_WORD = ir.IntType(64)


@intrinsic
def load(typing: Any, address: Any, kind: Any) -> Any:
    """Loads an integer of a NumPy type's width, extended with zeros to an int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(kind.dtype.bitwidth).as_pointer())
        return builder.zext(builder.load(pointer, align=1), _WORD)

    return types.int64(types.int64, kind), generate


@intrinsic
def store(typing: Any, address: Any, kind: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        narrow = ir.IntType(kind.dtype.bitwidth)
        builder.store(builder.trunc(arguments[2], narrow), builder.inttoptr(arguments[0], narrow.as_pointer()), align=1)

    return types.void(types.int64, kind, types.int64), generate


@jit.helper
def read(array: int, index: int, size: int) -> int:
    """Returns element `index` of an array of `size`-byte elements."""
    bits: int
    if size == 8:
        bits = load(array + 8 * index, np.uint64)
    elif size == 4:
        bits = load(array + 4 * index, np.uint32)
    elif size == 2:
        bits = load(array + 2 * index, np.uint16)
    else:
        bits = load(array + index, np.uint8)
    return bits


@jit.helper
def write(array: int, index: int, size: int, bits: int) -> None:
    if size == 8:
        store(array + 8 * index, np.uint64, bits)
    elif size == 4:
        store(array + 4 * index, np.uint32, bits)
    elif size == 2:
        store(array + 2 * index, np.uint16, bits)
    else:
        store(array + index, np.uint8, bits)


@jit.parallel
def copy(part: int, parts: int, target: int, source: int, nbytes: int) -> None:
    """Writes zeros if `source` is the address 0."""
    begin, end = nbytes * part // parts, nbytes * (part + 1) // parts
    if source:
        copy_bytes(target + begin, source + begin, end - begin)
    else:
        zero_bytes(target + begin, end - begin)
