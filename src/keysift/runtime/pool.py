"""The threads that CPU kernels run on.

Numba's own `parallel=True` aborts after `fork` and under concurrent callers, so kernels are serial, release the
GIL, and run side by side here.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


@functools.cache
def threads() -> int:
    """`KEYSIFT_NUM_THREADS`, or the cores that this process may use."""
    chosen = os.environ.get("KEYSIFT_NUM_THREADS", "").strip()
    if not chosen:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not chosen.isdecimal() or int(chosen) < 1:
        raise ValueError(f"KEYSIFT_NUM_THREADS must be a whole number of 1 or more, got {chosen!r}")
    return int(chosen)


class _Workers:
    """Threads that run what they are handed. `ThreadPoolExecutor` costs several times as much for each task."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.count = 0
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, or may start no more threads.
            for _ in range(threads() - 1):
                threading.Thread(target=self._serve, name="keysift", daemon=True).start()
                self.count += 1

    def _serve(self) -> None:
        while True:
            self.tasks.get()()


_workers = functools.cache(_Workers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.cache_clear)


def parts_for(work: int, grain: int) -> int:
    """Into how many parts to split `work` items. Waking a thread costs about 50 µs, so a `grain` should take more."""
    return max(1, min(threads(), work // grain))


def run(kernel: Callable[..., Any], parts: int, *arguments: Any) -> None:
    """Call `kernel(part, parts, *arguments)` for each part. Parts may run in any order, and one after another."""
    if parts == 1:
        kernel(0, 1, *arguments)
        return
    remaining, errors = iter(range(parts)), []
    # A helper holds its lock while it works. One that starts after the caller has had that lock finds no part left.
    locks = [threading.Lock() for _ in range(min(parts - 1, _workers().count))]

    def work() -> None:
        for part in remaining:
            kernel(part, parts, *arguments)

    def help_out(lock: threading.Lock) -> None:
        with lock:
            try:
                work()
            except BaseException as error:
                errors.append(error)

    try:
        for lock in locks:
            _workers().tasks.put(functools.partial(help_out, lock))
        work()
    finally:
        # Outlast the helpers even if interrupted: they use memory that the caller is about to free.
        while locks:
            try:
                collections.deque(remaining, maxlen=0)
                with locks[-1]:
                    locks.pop()
            except KeyboardInterrupt as error:
                errors.insert(0, error)
    if errors:
        raise errors[0]
