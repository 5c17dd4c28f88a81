"""Converts between the bits of 16-bit floats, which Numba lacks, and those of float32. `half.cuh` is its twin."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import bit_cast


@jit.helper
def as_float32(bits: int) -> Any:
    return bit_cast(np.uint32(bits), np.float32)


@jit.helper
def bits_of_float32(number: Any) -> Any:
    return np.int64(bit_cast(np.float32(number), np.uint32))


@jit.helper
def widen_bfloat16(bits: int) -> int:
    return bits << 16


@jit.helper
def widen_float16(bits: int) -> Any:
    """No operand is a subnormal float32, which would be slow."""
    magnitude = np.int32(bits & 0x7FFF)
    normal = np.int32((magnitude << 13) + ((224 if magnitude >= 0x7C00 else 112) << 23))
    subnormal = bit_cast(np.float32(magnitude) * np.float32(2.0**-24), np.int32)
    value = bit_cast(subnormal if magnitude < 0x400 else normal, np.float32)
    return bit_cast(-value if bits & 0x8000 else value, np.uint32)


@jit.helper
def narrow_bfloat16(bits: int) -> int:
    """Rounds to nearest, ties to even. The number must not be a NaN."""
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@jit.helper
def narrow_float16(bits: int) -> Any:
    """Rounds to nearest, ties to even. The number must not be a NaN."""
    sign, magnitude = bits >> 16 & 0x8000, bits & 0x7FFFFFFF
    if magnitude < 0x38800000:  # The result is subnormal, and adding 0.5 rounds to its unit.
        return sign | (bits_of_float32(as_float32(magnitude) + np.float32(0.5)) - 0x3F000000)
    return sign | min(0x7C00, (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13)
