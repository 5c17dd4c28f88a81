"""Sort keys and fixed-point weights of tokens. `cuda/weights.cuh` is its twin, and explains the terms."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import bit_cast, fma, multiply_high
from keysift.cpu.math import natural_log, power_of_two
from keysift.sampling.layout import INDEX_BITS, LAST_INDEX, TWO_OVER_LN2, WEIGHT_BITS

FULL_WEIGHT = np.float32(2**WEIGHT_BITS)
LARGEST = np.finfo(np.float32).max
SMALLEST = np.finfo(np.float32).smallest_subnormal
ZERO, ONE, INFINITY = np.float32(0), np.float32(1), np.float32(np.inf)
_SIGN = 1 << 31


@jit.helper
def finite(value: Any) -> Any:
    return value if value < LARGEST else LARGEST


@jit.helper
def key_of(value: Any, index: int) -> Any:
    bits = np.int64(bit_cast(value, np.uint32))
    ordered = 2 * _SIGN - bits if bits >= _SIGN else _SIGN + bits
    return ordered << INDEX_BITS | LAST_INDEX - index


@jit.helper
def value_of(key: int) -> Any:
    ordered = key >> INDEX_BITS
    return bit_cast(np.uint32(ordered - _SIGN if ordered >= _SIGN else -ordered), np.float32)


@jit.helper
def index_of(key: int) -> int:
    return LAST_INDEX - (key & LAST_INDEX)


@jit.helper
def holds(threshold: int, value: Any, index: int) -> Any:
    return (value > value_of(threshold)) | ((value == value_of(threshold)) & (index <= index_of(threshold)))


class Scale(NamedTuple):
    logits: bool
    top: Any
    temperature: Any
    factor: Any
    """Scales a probability to a share, or half a logit's distance from the top to an exponent."""
    everything: int
    """This threshold keeps all the tokens that have weight."""


@jit.helper
def lowest_threshold(logits: bool) -> Any:
    return key_of(-LARGEST if logits else SMALLEST, LAST_INDEX)


@jit.helper
def scale_of(logits: bool, top: Any, temperature: Any) -> Scale:
    if logits:
        factor = finite(np.float32(TWO_OVER_LN2) / temperature)
    else:
        exponent = bit_cast(top, np.int32) >> 23
        factor = bit_cast(np.int32((253 - exponent) << 23 if exponent < 253 else 0x00200000), np.float32)
    return Scale(
        logits, top, temperature, factor, key_of(top, LAST_INDEX) if top == INFINITY else lowest_threshold(logits)
    )


@jit.helper
def share_of(scale: Scale, value: Any) -> Any:
    """Returns the share of the full weight that a value within `scale.everything` has."""
    if scale.logits:
        exponent = fma(finite(value), np.float32(0.5), np.float32(-0.5) * finite(scale.top)) * scale.factor
        return power_of_two(exponent if exponent > np.float32(-64) else np.float32(-64))
    return finite(value) * scale.factor


@jit.helper
def weight_of(scale: Scale, value: Any) -> Any:
    """Adding 2^52 rounds to an integer, in a way that every vector unit can."""
    return bit_cast(np.float64(share_of(scale, value) * FULL_WEIGHT) + 2.0**52, np.int64) - (1075 << 52)


@jit.helper
def threshold_by_ratio(scale: Scale, ratio: float) -> Any:
    """Returns the threshold that keeps the tokens weighing at least `ratio` times as much as the best."""
    if scale.logits:
        exact = np.float64(scale.top) + np.float64(finite(scale.temperature)) * natural_log(ratio)
    else:
        exact = ratio * np.float64(scale.top)
    nearest = np.float32(exact)
    return key_of(nearest, LAST_INDEX) + (1 << INDEX_BITS if nearest < exact else 0)


@jit.helper
def mass_needed(p: Any, total: int) -> Any:
    fraction = np.uint64(np.float64(p) * 2.0**64)
    needed = np.int64(multiply_high(fraction, total)) + (fraction * np.uint64(total) != 0)
    return needed if needed else 1


@jit.helper
def log_probability(scale: Scale, value: Any, mass: int) -> Any:
    below_top = 0.0 if value == scale.top else (np.float64(value) - scale.top) / scale.temperature
    return np.float32(below_top - natural_log(np.float64(mass) / FULL_WEIGHT))
