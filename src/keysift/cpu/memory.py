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


def _element(builder: Any, arguments: Any, kind: Any) -> Any:
    """LLVM vectorizes a loop over the index, but not one over the address."""
    address, index = arguments[:2]
    return builder.gep(builder.inttoptr(address, ir.IntType(kind.dtype.bitwidth).as_pointer()), [index])


@intrinsic
def _load(typing: Any, address: Any, index: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.load(_element(builder, arguments, kind), align=1), _WORD)

    return types.int64(types.int64, types.int64, kind), generate


@intrinsic
def _store(typing: Any, address: Any, index: Any, kind: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        narrow = builder.trunc(arguments[3], ir.IntType(kind.dtype.bitwidth))
        builder.store(narrow, _element(builder, arguments, kind), align=1)

    return types.void(types.int64, types.int64, kind, types.int64), generate


@jit.helper
def load(address: int, kind: Any) -> Any:
    """Loads an integer of a NumPy type's width, extended with zeros to an int64."""
    return _load(address, 0, kind)


@jit.helper
def store(address: int, kind: Any, value: Any) -> None:
    _store(address, 0, kind, value)


@jit.helper
def read(array: int, index: int, size: int) -> int:
    """Returns element `index` of an array of `size`-byte elements."""
    bits: int
    if size == 8:
        bits = _load(array, index, np.uint64)
    elif size == 4:
        bits = _load(array, index, np.uint32)
    elif size == 2:
        bits = _load(array, index, np.uint16)
    else:
        bits = _load(array, index, np.uint8)
    return bits


@jit.helper
def write(array: int, index: int, size: int, bits: int) -> None:
    if size == 8:
        _store(array, index, np.uint64, bits)
    elif size == 4:
        _store(array, index, np.uint32, bits)
    elif size == 2:
        _store(array, index, np.uint16, bits)
    else:
        _store(array, index, np.uint8, bits)


@jit.parallel
def copy(part: int, parts: int, target: int, source: int, nbytes: int) -> None:
    """Writes zeros if `source` is the address 0."""
    begin, end = nbytes * part // parts, nbytes * (part + 1) // parts
    if source:
        copy_bytes(target + begin, source + begin, end - begin)
    else:
        zero_bytes(target + begin, end - begin)
