"""The threads that CPU kernels run on.

Numba's own `parallel=True` aborts after `fork` and under concurrent callers, so kernels are serial, release the
GIL, and run side by side here.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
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


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, threads() - 1), "keysift")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)


def parts_for(work: int, grain: int) -> int:
    """Into how many parts to split `work` items. Waking a thread costs about 50 µs, so a `grain` should take more."""
    return max(1, min(threads(), work // grain))


def run(kernel: Callable[..., Any], parts: int, *arguments: Any) -> None:
    """Call `kernel(part, parts, *arguments)` for each part. Parts may run in any order, and one after another."""
    if parts == 1:
        kernel(0, 1, *arguments)
        return
    remaining = iter(range(parts))

    def work() -> None:
        for part in remaining:
            kernel(part, parts, *arguments)

    helpers: list[Future[None]] = []
    try:
        for _ in range(min(parts, threads()) - 1):
            try:
                helpers.append(_executor().submit(work))
            except RuntimeError:  # The interpreter is exiting, or may start no more threads.
                break
        work()
    finally:
        _finish(helpers)


def _finish(helpers: list[Future[None]]) -> None:
    """Outlast the running helpers even if interrupted: they use memory that the caller is about to free."""
    interrupt = None
    while True:
        try:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
            break
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt
    for helper in started:
        helper.result()
