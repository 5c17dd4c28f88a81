"""Counter-based random numbers, with the same bits as `philox.cuh`."""

from __future__ import annotations

from typing import Any

import numpy as np

from keysift.cpu import jit

_LOW_WORD = 0xFFFFFFFF


@jit.helper
def philox(seed: Any, offset: Any, row: Any, attempt: Any) -> Any:
    """Returns the first 64 bits of Philox4x32-10. Only the low half of each int64 here matters."""
    key0, key1 = seed & _LOW_WORD, seed >> 32
    a, b, c, d = offset, offset >> 32, row, attempt
    for _ in range(10):
        left = np.int64(np.uint64(a & _LOW_WORD) * np.uint64(0xD2511F53))
        right = np.int64(np.uint64(c & _LOW_WORD) * np.uint64(0xCD9E8D57))
        a, b, c, d = (right >> 32) ^ b ^ key0, right, (left >> 32) ^ d ^ key1, left
        key0 += 0x9E3779B9
        key1 += 0xBB67AE85
    return b << 32 | a & _LOW_WORD
