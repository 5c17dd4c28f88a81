"""Compiles CPU kernels with Numba, through keysift's disk cache.

Numba's own cache misses changes to the helpers that a kernel inlines, raises on a damaged or unwritable folder,
and can mix up signatures when processes fill it at once.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np

from keysift.core import cache
from keysift.cpu import hooks

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from keysift\.(?!backends )([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def dependencies(file: Path) -> dict[Path, str]:
    """Returns the text of a file and of the keysift modules that it imports, directly or not.

    The names that the package `backends` exports are for public calls, so its imports are not followed.
    """
    found: dict[Path, str] = {}
    pending = [file]
    while pending:
        if (path := pending.pop()) not in found and path.is_file():
            found[path] = path.read_text(encoding="utf-8")
            for module, names in _IMPORT.findall(found[path]):
                base = _PACKAGE.joinpath(*module.split("."))
                pending += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
    return found


@functools.cache
def _fingerprint(file: Path) -> str:
    """A kernel inlines helpers and constants, so its cache entry depends on all that its module imports."""
    texts = sorted(dependencies(file).values())
    return cache.digest(texts, sys.version, np.__version__, numba.__version__, llvmlite.__version__)


def _identity(function: Callable[..., Any]) -> tuple[Any, ...]:
    code = function.__code__
    return _fingerprint(Path(code.co_filename)), function.__module__, function.__qualname__, code.co_firstlineno


def _name_by_closure(function: Callable[..., Any]) -> None:
    """Kernels that one factory makes differ only in what they close over, so that goes into their names."""
    if cells := function.__closure__:
        values = [getattr(cell.cell_contents, "__qualname__", cell.cell_contents) for cell in cells]
        function.__qualname__ += "_" + cache.digest(values)[:12]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Makes a kernel that Python calls. It is compiled at first use, cached on disk, and run without the GIL."""
    _name_by_closure(function)
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    hooks.use_disk_cache(compiled, lambda: _identity(function))
    return compiled


class Parallel(NamedTuple):
    compiled: Any


def parallel(function: Callable[..., None]) -> Parallel:
    """Makes a kernel of `(part, parts, ...)`, for `pool.run`."""
    return Parallel(kernel(function, pipeline_class=hooks.parallel_for_compiler()))


@functools.cache
def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Makes a C function, which may not allocate. It has an `address`, and `ctypes` to call it by."""
    return hooks.c_function(function, signature, lambda: _identity(function))


def helper(function: Callable[..., Any]) -> Any:
    """Makes a function that kernels inline. It counts no references, so it may not allocate."""
    _name_by_closure(function)
    return hooks.inlined(function)
