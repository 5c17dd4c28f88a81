"""A plan as the driver takes it: the memory of every call's arguments, and where a replay's sources go in it."""

from __future__ import annotations

import array
import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

from keysift.cuda import driver
from keysift.cuda.plan import STREAM, Fill, FloatScalar, Launch, Plan, Symbol, Word

_STREAM = Symbol(STREAM)
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6
_word_in, _constant = ctypes.c_int64.from_buffer, ctypes.c_void_p.from_param


class LaunchRecording:
    """Every driver call here takes four 64-bit words."""

    def __init__(self, plan: Plan) -> None:
        self.words: list[Any] = []
        self.links: list[int] = []
        """The positions that hold the address of another word, as yet in bytes from the first."""
        self.calls: list[tuple[str, int]] = []
        """Each driver function, and the position of its arguments."""
        for step in plan.steps:
            if isinstance(step, Launch):
                self._add_launch(step)
            else:
                function = "cuMemsetD8Async" if isinstance(step, Fill) else "cuMemcpyDtoDAsync"
                self.calls.append((function, self._store(*step, _STREAM)))
        self.symbols = [(at, word) for at, word in enumerate(self.words) if isinstance(word, Symbol)]
        """The positions that each replay fills in."""
        for at, _ in self.symbols:
            self.words[at] = 0

    def _store(self, *words: Word) -> int:
        self.words += words
        return len(self.words) - len(words)

    def _add_launch(self, launch: Launch) -> None:
        kernel: Any = launch.kernel
        # A `CUlaunchAttribute` is an id and 64 bytes. A `CUlaunchConfig` begins with seven fields of 32 bits.
        first = len(self.words)
        if launch.cluster > 1:
            self._store(_CLUSTER_DIMENSION, launch.cluster | 1 << 32, 1, *[0] * 6)
        if launch.cooperative:
            self._store(_COOPERATIVE, 1, *[0] * 7)
        if launch.pdl:
            self._store(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, *[0] * 7)
        shape = launch.grid[0] | launch.grid[1] << 32, launch.planes | launch.block << 32, 1 | 1 << 32, launch.shared
        config = self._store(*shape, _STREAM, 8 * first, (len(self.words) - first) // 9)
        parameters = self._store(8 * self._store(*launch.arguments))
        arguments = self._store(8 * config, int(kernel.function), 8 * parameters, 0)
        self.links += config + 5, parameters, arguments, arguments + 2
        self.calls.append(("cuLaunchKernelEx", arguments))

    def new_memory(self) -> array.array[int]:
        """Returns a copy of the words, linked to one another."""
        memory = array.array("q", self.words)
        start = memory.buffer_info()[0]
        for at in self.links:
            memory[at] += start
        return memory


def replayer(plan: Plan, gpu: driver.DriverGpu) -> Callable[..., None]:
    """Returns `replay(stream, workspace, *inputs, *outputs, *scalars)`, where arrays are addresses, 0 if absent.

    Each replay has a copy of the memory to itself, so threads and signal handlers may replay at the same time. It makes
    its driver calls from C, with no bytecode in between, so a signal handler never meets an operation half queued.
    """
    recording = LaunchRecording(plan)
    idle: list[Any] = []
    floats: list[tuple[int, int]] = []
    plain, shifted = floats.copy(), []
    for at, symbol in recording.symbols:
        if symbol.offset:
            shifted.append((at, symbol.source, symbol.offset))
        else:
            (floats if type(symbol) is FloatScalar else plain).append((at, symbol.source))
    recording.symbols.clear()  # Thousands of plans are cached, and the garbage collector would visit them all.

    def replay(*sources: Any) -> None:
        try:
            words, as_floats, calls, patched = idle.pop()
        except IndexError:
            words, as_floats, calls, patched = *_new_copy(recording), None
        if sources != patched:  # In a steady loop, a caching allocator hands out the same addresses again.
            for at, source in plain:
                words[at] = sources[source]
            for at, source, offset in shifted:
                words[at] = sources[source] + offset
        for at, source in floats:
            as_floats[at] = sources[source]
        if len(calls) == 1:
            if status := calls[0]():
                gpu.retry(status, calls)
        elif status := next(filter(None, map(driver.call_from_c, pending := iter(calls))), 0):
            gpu.retry(status, calls[-1 - operator.length_hint(pending) :])
        idle.append((words, as_floats, calls, sources))

    return replay


def _new_copy(recording: LaunchRecording) -> tuple[Any, Any, list[Callable[[], int]]]:
    """Returns new memory as integers and as floats, and the driver calls that read it."""
    words = memoryview(recording.new_memory())
    calls: list[Callable[[], int]] = []
    for name, at in recording.calls:
        if name == "cuLaunchKernelEx":  # Its own arguments never change, and ctypes passes constants faster.
            arguments: Any = map(_constant, words[at : at + 4])
        else:
            arguments = [_word_in(words, 8 * position) for position in range(at, at + 4)]
        calls.append(functools.partial(driver.c_function(name), *arguments))
    return words, words.cast("B").cast("d"), calls
