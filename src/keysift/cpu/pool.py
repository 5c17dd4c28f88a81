"""The thread pool that CPU kernels run on. `run` is its parallel for loop.

Numba's own `parallel=True` aborts after `fork` and under concurrent callers, so kernels are serial, and their parts
run side by side here.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keysift.cpu.jit import Parallel


@functools.cache
def threads() -> int:
    """Returns `KEYSIFT_NUM_THREADS`, or the cores that this process's affinity and cgroup CPU quota allow."""
    chosen = os.environ.get("KEYSIFT_NUM_THREADS", "").strip()
    if not chosen:
        import joblib

        return int(joblib.cpu_count())
    if not chosen.isdecimal() or int(chosen) < 1:
        raise ValueError(f"KEYSIFT_NUM_THREADS must be a whole number of 1 or more, got {chosen!r}")
    return int(chosen)


@functools.cache
def _thread_pool() -> int:
    from keysift.cpu import scheduler

    address, serve = scheduler.create(threads())
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting, or may start no more threads.
        for thread in range(1, threads()):
            threading.Thread(target=serve, args=(thread,), name="keysift", daemon=True).start()
    return address


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_pool.cache_clear)


def parts_for(work: int, grain: int, uneven: bool = False) -> int:
    """Returns the number of parts for `work` items. A `grain` should take longer than waking a thread, 50 µs.

    Where items take `uneven` times, each thread gets several parts.
    """
    if work < 2 * grain:  # Small calls do not pay for importing joblib.
        return 1
    return min(threads() * (4 if uneven and threads() > 1 else 1), work // grain)


def run(kernel: Parallel, parts: int, *arguments: Any) -> None:
    """Calls `kernel(part, parts, *arguments)` for each part. Parts may run in any order, and one after another."""
    kernel.compiled(0 if parts == 1 else -_thread_pool(), parts, *arguments)
