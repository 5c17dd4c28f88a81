"""How the pool's threads share out the parts of a kernel, in machine code, so that none of them needs the GIL.

They meet on a board of 64-bit words. A caller posts a job there and works on it too. Whoever lowers `UNCLAIMED` owns a
part, and the job stays as it is until `UNFINISHED` is zero.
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
SEATS = 16
"""From here on, two words a thread: whether it sleeps, and the lock that it sleeps on. The caller is thread 0."""
_YIELDS = 400
"""Before a thread goes to sleep: about 0.2 ms, which bridges the Python between the kernels of a call."""
_WAKES = 4
"""Each thread wakes this many others, since a wake costs it a system call."""


@jit.helper
def _has_news(board: Any, thread: int) -> Any:
    if thread == 0:
        return load_atomic(board, UNFINISHED) == 0
    return load_atomic(board, UNCLAIMED) > 0 and load_atomic(board, PARTS) > thread


@jit.helper
def _await_news(board: Any, thread: int) -> None:
    """Whoever clears a sleeper's flag releases its lock, unless that is the sleeper itself. So no wake is lost."""
    asleep, yields = SEATS + 2 * thread, 0
    while not _has_news(board, thread):
        yields += 1
        if yields <= _YIELDS:
            call(board[YIELD], ())
            continue
        compare_and_swap(board, asleep, 0, 1)
        if not (_has_news(board, thread) and compare_and_swap(board, asleep, 1, 0)):
            call(board[ACQUIRE], (board[asleep + 1], 1))
        yields = 0


@jit.helper
def _wake(board: Any, thread: int) -> None:
    if compare_and_swap(board, SEATS + 2 * thread, 1, 0):
        call(board[RELEASE], (board[SEATS + 2 * thread + 1],))


@jit.helper
def _do_parts(board: Any) -> None:
    while True:
        left = load_atomic(board, UNCLAIMED)
        if left == 0:
            return
        if compare_and_swap(board, UNCLAIMED, left, left - 1) == left:
            status = call(board[FUNCTION], (board[ARGUMENTS], board[PARTS] - left))
            if status:
                board[STATUS] = status
            if fetch_and_add(board, UNFINISHED, -1) == 1:
                _wake(board, np.int64(0))


def work(board: Any, thread: int, function: int, arguments: int, parts: int) -> Any:
    """Thread 0 has `function(arguments, part)` called for each part, and returns a failed one's status, or 0.

    The other threads stay in here for good. A caller that finds the pool busy does its parts alone.
    """
    if thread == 0:
        if compare_and_swap(board, BUSY, 0, 1):
            status = 0
            for part in range(parts):
                status = status or call(function, (arguments, part))
            return status
        board[FUNCTION], board[ARGUMENTS], board[PARTS] = function, arguments, parts
        board[STATUS], board[UNFINISHED] = 0, parts
        fetch_and_add(board, UNCLAIMED, parts)
    while True:
        for other in range(_WAKES * thread + 1, _WAKES * (thread + 1) + 1):
            if other < board[THREADS] and _has_news(board, other):
                _wake(board, other)
        _do_parts(board)
        _await_news(board, thread)
        if thread == 0:
            status = board[STATUS]
            fetch_and_add(board, BUSY, -1)
            return status


def _address_of(function: Any) -> Any:
    return ctypes.cast(function, ctypes.c_void_p).value


def create(threads: int) -> tuple[int, Any]:
    """A new board's address, and `serve(thread)`. The board is never freed, since threads outlive the interpreter."""
    compiled = jit.callback(work, numba.int64(numba.types.CPointer(numba.int64), *[numba.int64] * 4))
    python, words = ctypes.pythonapi, SEATS + 2 * threads
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", python))
    new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))
    pointer = ctypes.cast(allocate(words, 8), ctypes.POINTER(ctypes.c_int64))
    board = np.ctypeslib.as_array(pointer, (words,))
    give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    board[WORK], board[THREADS], board[YIELD] = compiled.address, threads, _address_of(give_way)
    board[ACQUIRE], board[RELEASE] = map(_address_of, (python.PyThread_acquire_lock, python.PyThread_release_lock))
    for seat in range(SEATS + 1, words, 2):
        board[seat] = new_lock()
        python.PyThread_acquire_lock(ctypes.c_void_p(int(board[seat])), 1)
    return _address_of(pointer), lambda thread: compiled.ctypes(pointer, thread, 0, 0, 0)
