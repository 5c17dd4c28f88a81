"""Atomic sections: code in the middle of which no signal handler runs, and no other thread forks.

CPython's C handler only notes a signal. The Python handler runs later, and only on the thread whose id stands in
`_PyRuntime.main_thread`. A section on that thread clears the word until it ends, so every handler stays installed and
no signal is lost. Meanwhile `signal.signal` raises, as it does on any other thread.

No public interface does this. A blocked signal goes to another thread, which notes it all the same; swapping handlers
removes those that were installed from C; and handing a call to another thread takes longer than a small call.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def _find_main_thread_word() -> memoryview:
    """Returns a view of the word. Its offset differs between versions, but it follows the main interpreter's address.

    Where it is not found, a stand-in is returned, and handlers are not held back.
    """
    runtime = memoryview((ctypes.c_char * 2048).in_dll(ctypes.pythonapi, "_PyRuntime")).cast("B")
    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Main", ctypes.pythonapi))()
    threads = {*sys._current_frames(), threading.main_thread().ident}
    start = bytes(runtime).find(ctypes.c_void_p(interpreter))
    words = runtime[start : start + 56].cast("L") if start >= 0 else ()
    found = [words[at : at + 1] for at, word in enumerate(words) if word in threads]
    return cast(memoryview, found[0]) if found else memoryview(bytearray(8)).cast("L")


_main_thread = _find_main_thread_word()
INSIDE: set[int] = set()
"""The threads that are in a section."""
FORKING: set[int] = set()
"""The threads that are about to fork. Each takes `TURNSTILE` first, so that no section starts."""
TURNSTILE = threading.RLock()


def enter() -> int:
    """Starts a section, and returns what `leave` needs. Nothing may raise before the `try` that leaves it.

    Returns the thread's id, negated on the main thread; or 0 within another section.
    """
    thread = token = get_ident()
    if thread in INSIDE:
        return 0
    if _main_thread[0] == thread:
        _main_thread[0], token = 0, -thread
    INSIDE.add(thread)
    if FORKING:
        INSIDE.remove(thread)
        with TURNSTILE:
            INSIDE.add(thread)
    return token


def leave(token: int) -> None:
    """Ends a section, and runs the handlers of the signals that came during it."""
    if token < 0:
        INSIDE.remove(-token)
        _main_thread[0] = -token
        repr(None)  # This calls `PyErr_CheckSignals`, in a fifth of the time that ctypes would take.
    elif token:
        INSIDE.remove(token)


def atomic(function: Function) -> Function:
    """Makes each call of a function a section."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        token = enter()
        try:
            return function(*arguments, **keywords)
        finally:
            leave(token)

    return cast(Function, call)
