"""How the pool's threads share out the parts of a kernel, in machine code, so that none of them needs the GIL.

They share one control block of 64-bit words. A caller posts a job there and works on it too. Whoever lowers
`UNCLAIMED` owns a part, and the job stays as it is until `UNFINISHED` is zero.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numba
import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import call, compare_and_swap, fetch_and_add, load_atomic

# The first word is the address of `work`, through which a kernel finds it.
WORK, THREADS, YIELD, ACQUIRE, RELEASE, BUSY, FUNCTION, ARGUMENTS, PARTS, STATUS, UNCLAIMED, UNFINISHED = range(12)
SLEEPERS = 16
"""From here on each thread has two words: whether it sleeps, and the lock it sleeps on. The caller is thread 0."""
_YIELDS = 400
"""A thread yields this often before it sleeps. That takes about 0.2 ms, which bridges the kernels of one call."""
_WAKES = 4
"""Each thread wakes this many others, since a wake costs it a system call."""


@jit.helper
def _has_news(control: Any, thread: int) -> Any:
    if thread == 0:
        return load_atomic(control, UNFINISHED) == 0
    return load_atomic(control, UNCLAIMED) > 0 and load_atomic(control, PARTS) > thread


@jit.helper
def _await_news(control: Any, thread: int) -> None:
    """Whoever clears a sleeper's flag releases its lock, unless that is the sleeper itself. So no wake is lost."""
    asleep, yields = SLEEPERS + 2 * thread, 0
    while not _has_news(control, thread):
        yields += 1
        if yields <= _YIELDS:
            call(control[YIELD], ())
            continue
        compare_and_swap(control, asleep, 0, 1)
        if not (_has_news(control, thread) and compare_and_swap(control, asleep, 1, 0)):
            call(control[ACQUIRE], (control[asleep + 1], 1))
        yields = 0


@jit.helper
def _wake(control: Any, thread: int) -> None:
    if compare_and_swap(control, SLEEPERS + 2 * thread, 1, 0):
        call(control[RELEASE], (control[SLEEPERS + 2 * thread + 1],))


@jit.helper
def _do_parts(control: Any) -> None:
    while True:
        left = load_atomic(control, UNCLAIMED)
        if left == 0:
            return
        if compare_and_swap(control, UNCLAIMED, left, left - 1) == left:
            status = call(control[FUNCTION], (control[ARGUMENTS], control[PARTS] - left))
            if status:
                control[STATUS] = status
            if fetch_and_add(control, UNFINISHED, -1) == 1:
                _wake(control, np.int64(0))


def work(control: Any, thread: int, function: int, arguments: int, parts: int) -> Any:
    """Thread 0 has `function(arguments, part)` called for each part, and returns a failed one's status, or 0.

    The other threads stay in here for good. A caller that finds the pool busy does its parts alone.
    """
    if thread == 0:
        if compare_and_swap(control, BUSY, 0, 1):
            status = 0
            for part in range(parts):
                status = status or call(function, (arguments, part))
            return status
        control[FUNCTION], control[ARGUMENTS], control[PARTS] = function, arguments, parts
        control[STATUS], control[UNFINISHED] = 0, parts
        fetch_and_add(control, UNCLAIMED, parts)
    while True:
        for other in range(_WAKES * thread + 1, _WAKES * (thread + 1) + 1):
            if other < control[THREADS] and _has_news(control, other):
                _wake(control, other)
        _do_parts(control)
        _await_news(control, thread)
        if thread == 0:
            status = control[STATUS]
            fetch_and_add(control, BUSY, -1)
            return status


def _address_of(function: Any) -> Any:
    return ctypes.cast(function, ctypes.c_void_p).value


def create(threads: int) -> tuple[int, Any]:
    """Returns a new control block's address, and `serve(thread)`. Threads outlive Python, so it is never freed."""
    compiled = jit.callback(work, numba.int64(numba.types.CPointer(numba.int64), *[numba.int64] * 4))
    python, words = ctypes.pythonapi, SLEEPERS + 2 * threads
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", python))
    new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))
    pointer = ctypes.cast(allocate(words, 8), ctypes.POINTER(ctypes.c_int64))
    control = np.ctypeslib.as_array(pointer, (words,))
    give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    control[WORK], control[THREADS], control[YIELD] = compiled.address, threads, _address_of(give_way)
    control[ACQUIRE], control[RELEASE] = map(_address_of, (python.PyThread_acquire_lock, python.PyThread_release_lock))
    for lock in range(SLEEPERS + 1, words, 2):
        control[lock] = new_lock()
        python.PyThread_acquire_lock(ctypes.c_void_p(int(control[lock])), 1)
    return _address_of(pointer), lambda thread: compiled.ctypes(pointer, thread, 0, 0, 0)
