"""What a family's benchmark module uses: cases, clocks and peers. All times are in microseconds.

A family is a module of this package with a function `cases()` that yields `Case`s. A case checks its outputs, and
only then times them.
"""

import ctypes
import functools
import importlib
import math
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from keysift.runtime import cache

OURS = "keysift"
LIMIT = "limit"


@dataclass
class Result:
    times: dict[str, float | None]
    """By contestant: `OURS`, the peers (`None` for an absent one), and `LIMIT`, the hardware's bound."""
    clock: str = "GPU"
    """GPU, or wall."""
    notes: dict[str, object] = field(default_factory=dict)
    """Figures other than times, such as bytes per entry or a peer's best setting."""


@dataclass
class Case:
    name: str
    measure: Callable[[], Result]
    device: str = "cuda"


def gpu_time(calls: Callable | Sequence[Callable], *, budget: float = 0.05) -> float:
    """The median GPU time of one call, from replays of a CUDA graph that runs `calls` in turn.

    Give several calls to rotate among inputs. Short ones are repeated within the graph, to hide its launch.
    """
    calls = [calls] if callable(calls) else list(calls)
    for call in calls:
        call()
    estimate = _elapsed(lambda: [call() for call in calls])
    repeats = max(1, min(100 // len(calls), int(2000 / estimate)))
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than the timing.
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            for call in calls * repeats:
                call()
        finally:
            graph.capture_end()
    graph.replay()
    return event_time(graph.replay, budget=budget) / (repeats * len(calls))


def event_time(call: Callable, *, before: Callable | None = None, budget: float = 0.05) -> float:
    """The median time between CUDA events around a call that cannot be captured, or needs `before` to reset it."""
    return _median(lambda: _elapsed(call), before, budget)


def wall_time(call: Callable, *, before: Callable | None = None, repeats: int = 1, budget: float = 0.3) -> float:
    """The median wall time of a call, with any GPU work finished. Use `repeats` in a row for a small eager call."""

    def once() -> float:
        _synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        _synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    return _median(once, before, budget)


def copies_past_l2(nbytes: int) -> int:
    """How many sets of inputs of this size to rotate among, so that none is still cached at its next turn."""
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return 1 if nbytes >= 3 * l2_bytes else min(64, math.ceil(3 * l2_bytes / nbytes))


def copy_time(nbytes: int, copies: int = 1) -> float:
    """The GPU time of a copy that reads and writes `nbytes` in all."""
    pairs = torch.randint(99, (copies, 2, math.ceil(nbytes / 32) * 4), dtype=torch.int32, device="cuda")
    # In a graph, some large copies go to the copy engine, which is slower than a kernel.
    copies = [functools.partial(target.copy_, source) for source, target in pairs]
    kernels = [functools.partial(torch.bitwise_not, source, out=target) for source, target in pairs]
    return min(gpu_time(copies), gpu_time(kernels))


@functools.cache
def peer(module: str):
    """A peer's Python module, or `None`, with a line that names it, if it is absent."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"  skipping {module}: {error}")
        return None


@functools.cache
def driver(source: str, *flags: str) -> ctypes.CDLL | None:
    """A `.cu` file of this package, built once by nvcc; or `None`, with a line that says why, if it cannot be."""
    path = Path(__file__).parent / source
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    library = cache.folder() / f"{cache.digest(path.read_text(), flags, arch)}.driver.so"
    if not library.exists():
        if not (nvcc := shutil.which("nvcc")):
            print(f"  skipping {source}: nvcc is not on the PATH")
            return None
        library.parent.mkdir(parents=True, exist_ok=True)
        common = ["-std=c++17", "-O3", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC"]
        partial = library.with_suffix(".partial")
        built = subprocess.run([nvcc, *common, *flags, path, "-o", partial], capture_output=True, text=True)
        if built.returncode:
            print(f"  skipping {source}: nvcc failed\n{built.stderr[:1000]}")
            return None
        partial.replace(library)
    return ctypes.CDLL(str(library))


def current_stream() -> ctypes.c_void_p:
    """For a driver's argument."""
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


@functools.cache
def _capture_stream():
    return torch.cuda.Stream()


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _elapsed(call: Callable) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(1_000_000)  # Keeps the GPU busy while the host queues the call.
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _median(measure: Callable[[], float], before: Callable | None, budget: float) -> float:
    """Of at least three runs after one to warm up, and more while `budget` seconds last."""
    times, deadline = [], math.inf
    while len(times) < 4 or (len(times) < 100 and time.perf_counter() < deadline):
        if before:
            before()
        times.append(measure())
        deadline = min(deadline, time.perf_counter() + budget)
    return statistics.median(times[1:])
