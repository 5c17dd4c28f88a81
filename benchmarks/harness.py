"""What a family's benchmark module uses: cases, clocks and peers. All times are in microseconds.

A family is a module of this package with a function `cases()` that yields `Case`s. A case checks its outputs, and
only then times them. It uses keysift's public names alone, so that it can time any version.
"""

import functools
import importlib
import math
import os
import statistics
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks.results import LIMIT as LIMIT
from benchmarks.results import OURS as OURS


@dataclass
class Result:
    times: dict[str, float | None]
    """By contestant: `OURS`, the peers (`None` for one that did not run), and `LIMIT`, the hardware's bound."""
    clock: str = "GPU"
    """GPU, or wall."""
    notes: dict[str, object] = field(default_factory=dict)
    """Figures other than times, such as bytes per entry or a peer's best setting."""

    def beside(self, name: str, measure: Callable, *arguments) -> "Result":
        """Adds a peer's time, or the limit, which `measure(*arguments)` checks and returns."""
        self.times[name] = attempt(name, functools.partial(measure, *arguments))
        return self

    def beside_best(self, name: str, settings: dict[str, Callable[[], float]]) -> "Result":
        """Adds a peer's time under the best of its settings."""
        times = {setting: attempt(f"{name} ({setting})", measure) for setting, measure in settings.items()}
        best = min(filter(times.get, times), key=times.get, default=None)
        self.times[name] = times.get(best)
        if best and len(settings) > 1:
            self.notes[name] = best
        return self


@dataclass
class Case:
    name: str
    measure: Callable[[], Result]
    device: str = "cuda"
    one_thread: bool = False


def cpu_cases(name: str, measure: Callable[[], Result]) -> Iterator[Case]:
    """Yields a CPU case twice: with all threads, and with one."""
    yield Case(name, measure, "cpu")
    yield Case(f"{name}, one thread", measure, "cpu", one_thread=True)


class Absent(Exception):
    """A peer is not installed."""


@dataclass
class Run:
    """How this process measures, and what became of the peers of the current case."""

    check_only: bool = False
    with_peers: bool = True
    barred: Collection[str] = ()
    """The peers that have crashed an earlier process."""
    peer: str | None = None
    on_peer: Callable[[str | None], None] = lambda name: None
    """Is told which peer is running, so that a crash can be blamed on it."""
    absent: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def announce(self, peer: str | None) -> None:
        self.peer = peer
        self.on_peer(peer)


run = Run()


def attempt(name: str, measure: Callable[[], float]) -> float | None:
    """Returns a peer's time. If the peer is absent or fails, `run` records why, and the case goes on without it."""
    if not run.with_peers:
        return None
    if name in run.barred:
        run.failed[name] = "It crashed or hung its process."
        return None
    run.announce(name)
    measured = None
    try:
        measured = measure()
    except Absent as reason:
        run.absent[name] = str(reason)
    except Exception:
        run.failed[name] = traceback.format_exc()
        if not gpu_works():
            raise
    run.announce(None)
    return measured


def gpu_works() -> bool:
    """Is false after a fault that lasts as long as the process, such as a stray access or a broken capture."""
    try:
        if torch.cuda.is_initialized():
            torch.rand(1, device="cuda").item()
    except RuntimeError:
        return False
    return True


def need(module: str):
    """Returns a peer's Python module, or raises `Absent`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Absent(str(error)) from None


@functools.cache
def peer(module: str):
    """Returns a peer's Python module; or `None`, with a line that names it, if it is absent."""
    try:
        return need(module)
    except Absent as reason:
        print(f"  skipping {module}: {reason}")
        return None


def gpu_time(calls: Callable | Sequence[Callable], *, budget: float = 0.02) -> float:
    """The median GPU time of one call, from replays of a CUDA graph that runs `calls` in turn.

    Give several calls to rotate among inputs. Short ones are repeated within the graph, to hide its launch.
    """
    calls = [calls] if callable(calls) else list(calls[:1] if run.check_only else calls)
    for call in calls:
        call()
    estimate = math.inf if run.check_only else _elapsed(lambda: [call() for call in calls])
    repeats = max(1, min(100 // len(calls), int(2000 / estimate)))
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than the timing.
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(capture_error_mode="relaxed")  # RAFT sets up a handle at its first call on a stream.
        try:
            for call in calls * repeats:
                call()
        finally:
            graph.capture_end()
    graph.replay()
    return event_time(graph.replay, budget=budget) / (repeats * len(calls))


def event_time(call: Callable, *, before: Callable | None = None, budget: float = 0.02, head_start: int = 1) -> float:
    """The median time between CUDA events around a call that cannot be captured, or needs `before` to reset it.

    The GPU is kept busy for `head_start` million cycles, which the host should need to queue the call.
    """
    return _median(lambda: _elapsed(call, head_start), before, budget)


def wall_time(call: Callable, *, before: Callable | None = None, repeats: int = 1, budget: float = 0.1) -> float:
    """The median wall time of a call, with any GPU work finished. Use `repeats` in a row for a small eager call."""
    repeats = 1 if run.check_only else repeats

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
    return 1 if run.check_only else min(64, math.ceil(3 * l2_bytes / nbytes))


def copy_time(nbytes: int, copies: int = 1) -> float:
    """The GPU time of a copy that reads and writes `nbytes` in all."""
    pairs = torch.randint(99, (copies, 2, math.ceil(nbytes / 32) * 4), dtype=torch.int32, device="cuda")
    # In a graph, some large copies go to the copy engine, which is slower than a kernel.
    copies = [functools.partial(target.copy_, source) for source, target in pairs]
    kernels = [functools.partial(torch.bitwise_not, source, out=target) for source, target in pairs]
    return min(gpu_time(copies), gpu_time(kernels))


def workspace_bytes(call: Callable) -> int:
    """The most GPU memory that a call holds, beyond what it returns or leaves behind."""
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def as_rows(array: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`array[index]` at PyTorch's best: it gives each 16-byte row a whole block, unless the row is one element."""
    if array.ndim == 2 and array.shape[1] * array.itemsize == 16:
        return array.view(torch.complex128)[:, 0][index][:, None].view(array.dtype)
    return array[index]


def threads() -> int:
    """The threads that keysift uses on the CPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("KEYSIFT_NUM_THREADS") or cores)


@functools.cache
def _capture_stream():
    return torch.cuda.Stream()


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _elapsed(call: Callable, head_start: int = 1) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(head_start * 1_000_000)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _median(measure: Callable[[], float], before: Callable | None, budget: float) -> float:
    """Takes one run to warm up and at least three more, and goes on while `budget` seconds last."""
    times, deadline = [], math.inf
    while len(times) < 4 or (len(times) < 100 and time.perf_counter() < deadline):
        if before:
            before()
        times.append(measure())
        if run.check_only:
            return times[0]
        deadline = min(deadline, time.perf_counter() + budget)
    return statistics.median(times[1:])
