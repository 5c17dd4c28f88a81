"""Element types, described apart from any array library."""

from __future__ import annotations

import math
import struct
from typing import Any


class DType:
    """One element type. There is one object per type, so compare with `is`."""

    def __init__(self, name: str, size: int, kind: str, cuda: str = "", digits: int = 0, native: Any = None) -> None:
        self.name = name
        self.size = size
        self.kind = kind
        """`b`ool, signed `i`nteger, `u`nsigned integer, `f`loat, or `o`paque: moved but never read."""
        self.cuda = cuda
        """The type's name in device code."""
        self.digits = digits
        """Binary digits that the type holds exactly, the sign aside."""
        self.native = native
        """An opaque type's dtype object in the library that it came from."""
        self.is_integer = kind in "iu"
        self.is_float = kind == "f"
        self.is_number = kind in "iuf"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return (opaque, (self.native, self.size)) if self.kind == "o" else (named, (self.name,))

    @property
    def sign_bit(self) -> int:
        """Returns the mask of the sign; 0 where there is none."""
        return 1 << (8 * self.size - 1) if self.kind in "if" else 0

    @property
    def infinity_bits(self) -> int:
        """Returns the bits of `+inf`; 0 where there is none."""
        return self.sign_bit - (1 << (self.digits - 1)) if self.is_float else 0

    @property
    def lowest(self) -> int | float:
        return -math.inf if self.is_float else -self.sign_bit

    @property
    def highest(self) -> int | float:
        return math.inf if self.is_float else (1 << self.digits) - 1

    def holds(self, other: DType) -> bool:
        """Returns whether every value of `other` converts to this type without loss."""
        if self is other:
            return True
        if not self.is_number or other.kind == "o":
            return False
        if other.is_float:
            return self.is_float and self.size > other.size
        return self.digits >= other.digits and not (self.kind == "u" and other.kind == "i")


BOOL = DType("bool", 1, "b", "u8", 1)
INT8 = DType("int8", 1, "i", "i8", 7)
INT16 = DType("int16", 2, "i", "i16", 15)
INT32 = DType("int32", 4, "i", "i32", 31)
INT64 = DType("int64", 8, "i", "i64", 63)
UINT8 = DType("uint8", 1, "u", "u8", 8)
UINT16 = DType("uint16", 2, "u", "u16", 16)
UINT32 = DType("uint32", 4, "u", "u32", 32)
UINT64 = DType("uint64", 8, "u", "u64", 64)
FLOAT16 = DType("float16", 2, "f", "f16", 11)
BFLOAT16 = DType("bfloat16", 2, "f", "bf16", 8)
FLOAT32 = DType("float32", 4, "f", "f32", 24)
FLOAT64 = DType("float64", 8, "f", "f64", 53)

NUMBERS = (INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
BY_NAME = {dtype.name: dtype for dtype in (BOOL, *NUMBERS)}
UNSIGNED = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64}
SIGNED = {1: INT8, 2: INT16, 4: INT32, 8: INT64}

_opaque: dict[Any, DType] = {}


def named(name: str) -> DType:
    return BY_NAME[name]


def opaque(native: Any, size: int) -> DType:
    """Returns the type of a payload that keysift only moves, such as complex64."""
    return _opaque.setdefault(native, DType(str(native).removeprefix("torch."), size, "o", native=native))


def promote(a: DType, b: DType) -> DType | None:
    """Returns the smallest type that holds both exactly, if there is one."""
    for dtype in (a, b, *NUMBERS):
        if dtype.holds(a) and dtype.holds(b):
            return dtype
    return None


def encode(value: int | float, dtype: DType) -> int:
    """Returns the bits of a Python number in `dtype`, unsigned. Floats round; integers must fit."""
    if not dtype.is_float:
        return int(value) & ((1 << 8 * dtype.size) - 1)
    if dtype is BFLOAT16:
        if value != value:
            return 0x7FC0
        bits = encode(value, FLOAT32)
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    try:
        return int.from_bytes(struct.pack({2: "<e", 4: "<f", 8: "<d"}[dtype.size], value), "little")
    except (OverflowError, struct.error):
        return dtype.infinity_bits | (dtype.sign_bit if value < 0 else 0)


def to_signed(bits: int) -> int:
    """Returns 64 bits as the signed integer that an operation's scalars and a kernel's arguments take."""
    return bits - (1 << 64) if bits >= 1 << 63 else bits
