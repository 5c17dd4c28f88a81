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
_word_in = ctypes.c_int64.from_buffer


class LaunchRecording:
    """Every driver call here takes four 64-bit words."""

    def __init__(self, plan: Plan) -> None:
        self.words: list[int] = []
        self.symbols: list[tuple[int, Symbol]] = []
        """The positions that each replay fills in."""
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

    def _store(self, *words: Word) -> int:
        start = len(self.words)
        self.symbols += [(at, word) for at, word in enumerate(words, start) if isinstance(word, Symbol)]
        self.words += [0 if isinstance(word, Symbol) else word for word in words]
        return start

    def _add_launch(self, launch: Launch) -> None:
        kernel: Any = launch.kernel
        attributes = [
            *([(_CLUSTER_DIMENSION, launch.cluster | 1 << 32, 1)] if launch.cluster > 1 else []),
            *([(_COOPERATIVE, 1, 0)] if launch.cooperative else []),
            *([(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0)] if launch.pdl else []),
        ]
        # A `CUlaunchAttribute` is an id and 64 bytes. A `CUlaunchConfig` begins with seven fields of 32 bits.
        first = self._store(*[word for attribute in attributes for word in (*attribute, 0, 0, 0, 0, 0, 0)])
        shape = launch.grid[0] | launch.grid[1] << 32, 1 | launch.block << 32, 1 | 1 << 32, launch.shared
        config = self._store(*shape, _STREAM, 8 * first, len(attributes))
        parameters = self._store(8 * self._store(*launch.arguments))
        arguments = self._store(8 * config, int(kernel.function), 8 * parameters, 0)
        self.links += config + 5, parameters, arguments, arguments + 2
        self.calls.append(("cuLaunchKernelEx", arguments))

    def new_memory(self) -> array.array[int]:
        """Returns a copy of the words, linked to one another."""
        memory = array.array("q", self.words)
        for at in self.links:
            memory[at] += memory.buffer_info()[0]
        return memory


def replayer(plan: Plan, gpu: driver.DriverGpu) -> Callable[..., None]:
    """Returns `replay(stream, workspace, *inputs, *outputs, *scalars)`, where arrays are addresses, 0 if absent.

    Each replay has a copy of the memory to itself, so threads and signal handlers may replay at the same time. It makes
    its driver calls from C, with no bytecode in between, so a signal handler never meets an operation half queued.
    """
    recording = LaunchRecording(plan)
    floats = [(at, word.source) for at, word in recording.symbols if isinstance(word, FloatScalar)]
    patches = [(at, word.source, word.offset) for at, word in recording.symbols if not isinstance(word, FloatScalar)]
    idle: list[Any] = []

    def new_copy() -> Any:
        memory = recording.new_memory()
        calls = [
            functools.partial(driver.c_function(name), *[_word_in(memory, 8 * (at + i)) for i in range(4)])
            for name, at in recording.calls
        ]
        return memoryview(memory), memoryview(memory).cast("B").cast("d"), calls

    def replay(*sources: Any) -> None:
        try:
            copy = idle.pop()
        except IndexError:
            copy = new_copy()
        words, as_floats, calls = copy
        for at, source, offset in patches:
            words[at] = sources[source] + offset
        for at, source in floats:
            as_floats[at] = sources[source]
        pending = iter(calls)
        for status in filter(None, map(driver.call_from_c, pending)):
            gpu.retry(status, calls[-1 - operator.length_hint(pending) :])
            break
        idle.append(copy)

    return replay if plan.steps else lambda *sources: None
