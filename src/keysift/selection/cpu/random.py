"""The random numbers of `segment_sample`, with the same bits as `cuda/random.cuh`, which describes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu.intrinsics import bit_cast, fma, multiply_high
from keysift.cpu.jit import helper
from keysift.cpu.philox import philox

_u: Any = np.uint64
_f: Any = np.float32
_SERIES = tuple(map(_f, (0.16088213, -0.171036914, 0.199175119, -0.249833241, 0.333343685, -0.500000894, 1)))


@helper
def stream_of(random: Any, row: Any) -> Any:
    """`random` holds the seeds and the offsets, of which there is one or one for each row, and which the seeds are."""
    seeds, offsets, by_row = random
    counter = 0 if by_row else row
    return _u(philox(seeds[row if by_row else 0], offsets[min(row, offsets.size - 1)], counter, ~(counter >> 32)))


@helper
def _random_word(stream: Any, i: Any) -> Any:
    word = stream + _u(i) * _u(0x9E3779B97F4A7C15)
    word = (word ^ word >> _u(30)) * _u(0xBF58476D1CE4E5B9)
    return (word ^ word >> _u(27)) * _u(0x94D049BB133111EB)


@helper
def random_below(stream: Any, i: Any, bound: Any) -> Any:
    return np.int64(multiply_high(_random_word(stream, i), _u(bound)))


@helper
def _random_exponential(stream: Any, i: Any) -> Any:
    u = min(fma(_f(_random_word(stream, i)), _f(2.0**-64), _f(2.0**-64)), _f(1 - 2.0**-24))
    bits = bit_cast(_f(1) - u, np.int32)
    exponent = (bits - 0x3F3504F3) >> 23
    z = bit_cast(np.int32(bits - (exponent << 23)), np.float32) - _f(1) if exponent else -u
    series = _f(-0.104382038)
    for term in _SERIES:
        series = fma(series, z, term)
    return -fma(_f(exponent), _f(0.693147182), series * z)


@helper
def _reciprocal(x: Any) -> Any:
    guess = fma(fma(_f(0.323232323), x, _f(-1.45454545)), x, _f(2.12121212))
    guess = fma(guess, fma(-x, guess, _f(1)), guess)
    return fma(guess, fma(-x, guess, _f(1)), guess)


@helper
def race_key(weight: float, stream: Any, i: Any) -> Any:
    """Returns the sort key of a positive float64. Narrower weights get keys in the same order as on a GPU."""
    is_tiny = weight < 2.0**-64
    normal = bit_cast(weight * 2.0**64 if is_tiny else weight, np.int64)
    exponent = (normal >> 52) + (-64 if is_tiny else 72 if weight == np.inf else 0)
    mantissa = bit_cast(np.int32(normal >> 29 & 0x7FFFFF | 0x3F800000), np.float32)
    return _u(bit_cast(_random_exponential(stream, i) * _reciprocal(mantissa), np.int32) + ((2063 - exponent) << 23))
