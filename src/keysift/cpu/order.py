"""The one order of all dtypes, for CPU kernels. `order.cuh` is its twin.

`-0.0` equals `0.0`; all NaNs are equal, and greater than `+inf`.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba.extending import intrinsic

from keysift.core.dtypes import DType
from keysift.cpu import jit

Order = tuple[np.uint64, np.uint64, np.uint64]


@functools.cache
def order_of(dtype: DType, descending: bool = False) -> Order:
    """What `ordered` needs to know of a dtype. It is data, so that a kernel is compiled once per width."""
    return np.uint64(dtype.sign_bit), np.uint64(dtype.infinity_bits), np.uint64(2**64 - 1 if descending else 0)


@jit.helper
def canonical_bits(bits: int, infinity: int) -> Any:
    """Gives equal floats the same bits, with no branch. `infinity` holds the bits of `+inf`, or 0 for integers."""
    magnitude = bits & (infinity | infinity - 1)
    number = infinity | infinity >> 1 if magnitude > infinity else bits if magnitude else 0
    return number if infinity else bits


@intrinsic
def ordered(typing: Any, bits: Any, order: Any) -> Any:
    """Returns an unsigned integer as wide as `bits` that compares as the element does (in reverse, if descending)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, word = arguments[0], arguments[0].type
        sign, infinity, flip = (builder.trunc(builder.extract_value(arguments[1], i), word) for i in range(3))
        magnitude = builder.and_(value, builder.not_(sign))
        negative = builder.icmp_signed("<", value, word(0))
        as_integer = builder.xor(value, sign)
        as_float = builder.select(negative, builder.sub(sign, magnitude), as_integer)
        as_float = builder.select(builder.icmp_unsigned(">", magnitude, infinity), word(-1), as_float)
        return builder.xor(builder.select(builder.icmp_unsigned("==", infinity, word(0)), as_integer, as_float), flip)

    return bits(bits, order), generate
