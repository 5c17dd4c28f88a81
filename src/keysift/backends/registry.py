"""Finds the backend of an array, and reads `device=` and `dtype=` arguments, without importing any library."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from keysift.backends.base import Backend
from keysift.backends.library import LIBRARIES, OPTIONAL
from keysift.core.dtypes import BY_NAME, DType

_GPU_DEFAULT = "torch"
"""The library that a device given only by name, such as `"cuda"`, stands for."""


def backend_of(value: Any, name: str) -> Backend:
    """Returns the backend in which an argument lives. Lists, numbers, columns and frames count as NumPy."""
    if type(value) is not ndarray:
        for library in OPTIONAL:
            found: Backend | None = library.backend_of(value, name)
            if found is not None:
                return found
    backend: Backend = LIBRARIES["numpy"].backend_of(value, name)
    return backend


def backend_on(library: str | None, device: Any) -> Backend:
    """Returns a library's backend on a device. `None` means NumPy, which off the CPU gives way to another."""
    if str(device) == "cpu":
        library = library if library and LIBRARIES[library].default_device == "cpu" else "numpy"
    elif library is None or library == "numpy":
        library = implied_library(device) or _GPU_DEFAULT
    backend: Backend = LIBRARIES[library].backend_on(device)
    return backend


def implied_library(device: Any, *dtypes: Any) -> str | None:
    """Returns the library that a constructor's `device` and dtypes settle, if any."""
    for library in OPTIONAL:
        if library.is_implied(device, dtypes):
            return library.name
    return None if device is None or (isinstance(device, str) and device == "cpu") else _GPU_DEFAULT


def eagerly(container: str, arguments: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which no library stages a mutable container's call, so its state never becomes a tracer."""
    for library in OPTIONAL:
        if (context := library.eagerly(container, arguments)) is not None:
            return context
    return contextlib.nullcontext()


def as_dtype(value: Any, name: str) -> DType:
    """Reads a `dtype=` argument: a dtype of any library, its name, or `int`, `float` or `bool`."""
    if isinstance(value, DType):
        return value
    label = str(value).removeprefix("torch.")
    if label not in BY_NAME and value is not None:
        with contextlib.suppress(TypeError):
            label = np.dtype(value).name
    if label not in BY_NAME:
        raise TypeError(f"{name} must be one of {', '.join(BY_NAME)}; got {value!r}")
    return BY_NAME[label]
