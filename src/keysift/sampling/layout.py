"""The fixed-point formats that both devices share. `cuda/weights.cuh` explains them."""

from __future__ import annotations

from typing import Final

INDEX_BITS: Final = 23
"""A token's index takes so many low bits of its sort key."""
LAST_INDEX: Final = (1 << INDEX_BITS) - 1
WEIGHT_BITS: Final = 39
"""No token weighs more than `2**WEIGHT_BITS`."""
TWO_OVER_LN2: Final = 2.88539008
"""Turns half a difference of logits into an exponent of two."""

ACCEPTANCE_ATTEMPT: Final = 1 << 31
"""Verification numbers its random words from here on, where no plain draw's attempts reach."""
