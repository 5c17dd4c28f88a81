"""A fork waits for the other threads to be out of what a child could not finish for them.

That is an atomic section, an import that keysift makes or may need, and anything under Numba's or LLVM's lock.
"""

from __future__ import annotations

import contextlib
import functools
import logging  # noqa: F401 (Hooks run in reverse order, and a thread that we wait for may need logging's lock.)
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from keysift.core.interrupts import FORKING, INSIDE, TURNSTILE

_PATIENCE = 60
"""After this many seconds the fork goes ahead, since the other thread may be waiting for the one that forks."""
_NEEDED = "keysift", "joblib", "llvmlite", "narwhals", "numba", "safetensors", "torch"
"""The packages that a call may import. Other imports are not waited for, since a program may run inside one."""
_held: dict[int, contextlib.ExitStack] = {}


def _is_importing(frame: FrameType | None) -> bool:
    importing = False
    while frame is not None:
        if frame.f_code.co_name == "_find_and_load":
            importing = True
            if str(frame.f_locals.get("name")).partition(".")[0] in _NEEDED:
                return True
        elif importing and str(frame.f_globals.get("__name__")).startswith("keysift."):
            return True
        frame = frame.f_back
    return False


def _others_are_busy(thread: int) -> bool:
    frames = sys._current_frames()
    return bool(INSIDE) or any(_is_importing(frames[other]) for other in frames if other != thread)


def _before_fork(compiler_locks: Callable[[], list[Any]]) -> None:
    thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE
    if thread in INSIDE:  # The others may be waiting for this thread's container.
        return
    held = _held[thread] = contextlib.ExitStack()
    held.enter_context(TURNSTILE)
    held.callback(FORKING.discard, thread)
    FORKING.add(thread)
    while time.monotonic() < deadline:
        with contextlib.ExitStack() as attempt:
            for lock in compiler_locks():
                if not lock.acquire(timeout=0.1):
                    break
                attempt.callback(lock.release)
            else:
                if not _others_are_busy(thread):
                    held.push(attempt.pop_all())
                    return
        time.sleep(0.002)


def _after_fork() -> None:
    if held := _held.pop(threading.get_ident(), None):
        held.close()


def _after_fork_in_child() -> None:
    INSIDE.intersection_update([threading.get_ident()])
    _after_fork()


def guard_forks(compiler_locks: Callable[[], list[Any]]) -> None:
    if hasattr(os, "register_at_fork"):
        before = functools.partial(_before_fork, compiler_locks)
        os.register_at_fork(before=before, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
