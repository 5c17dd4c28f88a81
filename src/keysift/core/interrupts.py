"""Atomic sections: code in the middle of which no signal handler runs, and no other thread forks.

CPython's C handler only notes a signal. The Python handler runs later, and only on the thread whose id stands in
`_PyRuntime.main_thread`. A section on that thread clears the word until it ends, so every handler stays installed and
no signal is lost. Meanwhile `signal.signal` raises, as it does on any other thread.

No public interface does this. A blocked signal goes to another thread, which notes it all the same; swapping handlers
removes those that were installed from C; and handing a call to another thread takes longer than a small call.
Where the word cannot be used, the first section says so in a warning.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


_KNOWN_VERSIONS = (3, 10), (3, 14)
"""From the first to the last of these, `main_thread` is the one thread id soon after the main interpreter's address."""


def _find_main_thread_word() -> memoryview:
    """Returns a view of the word, or raises `LookupError` with the reason. It only reads."""
    if sys.implementation.name != "cpython" or not _KNOWN_VERSIONS[0] <= sys.version_info[:2] <= _KNOWN_VERSIONS[1]:
        raise LookupError("it does not know this version of Python")
    threads = sys._current_frames()
    if get_ident() not in threads:
        raise LookupError("threads are patched, as gevent does")
    runtime = memoryview((ctypes.c_char * 2048).in_dll(ctypes.pythonapi, "_PyRuntime")).cast("B")
    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Main", ctypes.pythonapi))()
    start, ids = bytes(runtime).find(ctypes.c_void_p(interpreter)), {*threads, threading.main_thread().ident}
    words = runtime[start : start + 56].cast("L") if start >= 0 else ()
    found = [words[at : at + 1] for at, word in enumerate(words) if word in ids]
    if len(found) != 1:
        raise LookupError("Python's runtime is not laid out as expected")
    return cast(memoryview, found[0])


def _is_signal_thread() -> bool:
    """Asks CPython whether handlers run on this thread. It checks that before it refuses the handler `None`."""
    try:
        signal.signal(signal.SIGINT, None)
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    return True


def _connect() -> tuple[memoryview, list[str]]:
    """Returns the word and no warning; or, if it is missing or does not behave, a stand-in and a warning."""
    try:
        word, thread = _find_main_thread_word(), get_ident()
        behaves = (word[0] == thread) == _is_signal_thread()
        if behaves and word[0] == thread:
            try:
                word[0] = 0
                behaves = not _is_signal_thread()
            finally:
                word[0] = thread
        if not behaves:
            raise LookupError("Python's runtime does not behave as expected")
    except (LookupError, ValueError, AttributeError) as error:
        return memoryview(bytearray(8)).cast("L"), [
            f"keysift cannot hold back signal handlers here, because {error}. Ctrl-C, or a handler that raises or uses "
            "a container, may leave that container half written. Use CPython 3.10 to 3.14 with unpatched threads, or "
            "use containers on a thread other than the main one"
        ]
    return word, []


_main_thread, _unsaid = _connect()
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
    elif _unsaid:
        with contextlib.suppress(IndexError):  # Another thread may be first.
            warnings.warn(_unsaid.pop(), RuntimeWarning, stacklevel=3)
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
