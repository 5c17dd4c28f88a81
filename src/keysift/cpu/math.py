"""exp2 and log, with the same bits as `math.cuh`."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import bit_cast, fma

_ROUNDER = np.float32(12582912.0)


@jit.helper
def power_of_two(t: Any) -> Any:
    """Returns 2^t for a float32 from -64 to 0."""
    rounded = t + _ROUNDER
    fraction = t - (rounded - _ROUNDER)
    series = fma(np.float32(0.00132647273), fraction, np.float32(0.00967151299))
    series = fma(series, fraction, np.float32(0.0555073358))
    series = fma(series, fraction, np.float32(0.240222424))
    series = fma(series, fraction, np.float32(0.693147004))
    series = fma(series, fraction, np.float32(1))
    return bit_cast(np.int32(bit_cast(series, np.int32) + (bit_cast(rounded, np.int32) << 23)), np.float32)


@jit.helper
def natural_log(x: float) -> Any:
    """Returns ln(x) for a positive normal float64."""
    bits = bit_cast(x, np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52
    mantissa = bit_cast(bits - (exponent << 52), np.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for odd in range(13, 0, -2):
        series = series * (s * s) + 2.0 / odd
    return exponent * 0.6931471805599453 + series * s
