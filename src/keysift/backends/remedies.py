"""Says how to convert what keysift does not take."""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from typing import Any

import numpy as np

_STRINGS = "number the strings first, as `pandas.factorize` does, or hash them to 64-bit integers"
_TIMES = 'convert times to integers of one unit, as `np.asarray(times, "datetime64[ns]").view("int64")` does'
_BY_KIND = {
    "U": _STRINGS,
    "S": _STRINGS,
    "T": _STRINGS,
    "M": _TIMES,
    "m": 'convert durations to integers of one unit, as `np.asarray(spans, "timedelta64[ns]").view("int64")` does',
}


def for_dtype(native: Any, otherwise: str = "convert it to one of those first") -> str:
    """Returns the remedy for an array of a library's dtype."""
    return _BY_KIND.get(getattr(native, "kind", ""), otherwise)


def for_object(value: Any) -> str:
    """Returns the remedy for an argument that is no array, or for an element that is no number."""
    if isinstance(value, str | bytes):
        return _STRINGS
    if isinstance(value, datetime.date | datetime.timedelta):
        return _BY_KIND["m" if isinstance(value, datetime.timedelta) else "M"]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return for_dtype(value.dtype)
    if value is None:
        return "put a number in its place"
    if hasattr(value, "toarray"):
        return "pass a sparse matrix as `.toarray()`, or its CSR rows as `.indptr` (a `row_ptr`) and `.data`"
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return "`np.from_dlpack` or `torch.from_dlpack` makes an array that shares its memory"
    if isinstance(value, Iterable):
        return "make one rectangular array of it, with `list` or `np.stack`"
    return "convert it to a numeric dtype first, with `astype`"
