"""Compiling CPU kernels with Numba, through keysift's disk cache.

Numba's own cache misses changes to the helpers that a kernel inlines, raises on a damaged or unwritable folder,
and can mix up signatures when processes fill it at once.
"""

from __future__ import annotations

import functools
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from numba.core import caching, ccallback, compiler, serialize

from keysift.core import cache
from keysift.cpu import parallel_for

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


class _DiskCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _name(self, signature: Any, context: Any) -> str:
        code = self._function.__code__
        identity = self._function.__module__, self._function.__qualname__, code.co_firstlineno
        machine = context.codegen().magic_tuple(), numba.config.BOUNDSCHECK
        return cache.digest(_fingerprint(Path(code.co_filename)), identity, str(signature), machine) + ".cpu"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        stored = cache.read(self._name(signature, context))
        return stored and compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            cache.write(self._name(signature, result.target_context), serialize.dumps(result._reduce()))


def _name_by_closure(function: Callable[..., Any]) -> None:
    """Kernels that one factory makes differ only in what they close over, so that goes into their names."""
    if cells := function.__closure__:
        values = [getattr(cell.cell_contents, "__qualname__", cell.cell_contents) for cell in cells]
        function.__qualname__ += "_" + cache.digest(values)[:12]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """A CPU kernel to call from Python: compiled at first use, cached on disk, run without the GIL."""
    _name_by_closure(function)
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    compiled._cache = _DiskCache(function)
    return compiled


class Parallel(NamedTuple):
    compiled: Any


def parallel(function: Callable[..., None]) -> Parallel:
    """A kernel of `(part, parts, ...)`, for `pool.run`."""
    return Parallel(kernel(function, pipeline_class=parallel_for.Compiler))


@functools.cache
def callback(function: Callable[..., Any], signature: Any) -> Any:
    """A C function, which may not allocate. It has an `address`, and `ctypes` to call it by."""
    options = {"error_model": "numpy", "_nrt": False}
    compiled = ccallback.CFunc(function, (signature.args, signature.return_type), {}, options)
    compiled._cache = _DiskCache(function)
    compiled.compile()
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call, inlined into them. It counts no references, so it may not allocate."""
    _name_by_closure(function)
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", forceinline=True, **options)(function)
