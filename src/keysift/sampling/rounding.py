"""Rounds float64 rows to float32 relative to their largest finite entry, so that they keep their proportions.

Every step is exact or one correctly rounded operation, and so gives the same bits in every library and on every device.
"""

from __future__ import annotations

import math

from keysift.backends import Array, Backend
from keysift.core.dtypes import FLOAT32, FLOAT64, INT64

_MANTISSA_BITS = 52
_BIAS = 1023
_TOP_EXPONENT = 100
"""With the largest probability near 2^100, those that become subnormal, which XLA flushes, have no share anyway."""


def round_rows(backend: Backend, values: Array, name: str) -> Array:
    """Returns float32 `"logits"` or `"probs"` that describe the same distributions."""
    if values.ndim == 0 or values.shape[-1] == 0:
        return backend.cast(values, FLOAT32)
    with backend.ignoring_overflow():
        return backend.cast(_shifted(backend, values) if name == "logits" else _scaled(backend, values), FLOAT32)


def where_kept(backend: Backend, filtered: Array, logits: Array) -> Array:
    """Returns the unshifted logits in float32, with `-inf` where `filtered` has it."""
    return backend.where(filtered > -math.inf, backend.cast(logits, FLOAT32), backend.full((), -math.inf, FLOAT32))


def _shifted(backend: Backend, logits: Array) -> Array:
    top = backend.row_max(backend.where(logits < math.inf, logits, backend.full((), -math.inf, FLOAT64)))
    return logits - backend.where(top > -math.inf, top, backend.full((), 0.0, FLOAT64))


def _scaled(backend: Backend, probs: Array) -> Array:
    """Multiplies each row by a power of two. As integers, positive floats keep their order and negative ones lose."""
    bits = backend.view(probs, INT64)
    top = backend.row_max(backend.where(bits < FLOAT64.infinity_bits, bits, backend.full((), 0, INT64)))
    exponent = (top >> _MANTISSA_BITS).clip(_TOP_EXPONENT, 2 * _BIAS)
    scale = backend.view((2 * _BIAS + _TOP_EXPONENT - exponent) << _MANTISSA_BITS, FLOAT64)
    if not backend.flushes_subnormals:
        return probs * scale
    # XLA reads subnormals as zero. Each is its bits times 2^-1074.
    unit = backend.view((2 * _BIAS + _TOP_EXPONENT - 1074 - exponent).clip(0, None) << _MANTISSA_BITS, FLOAT64)
    return backend.where((bits > 0) & (bits < 1 << _MANTISSA_BITS), backend.cast(bits, FLOAT64) * unit, probs * scale)
