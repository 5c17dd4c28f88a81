"""A plan's driver calls as data, so that machine code can make them again on other arrays, without Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import call, words_at
from keysift.cuda.gpu import Gpu, Kernel, Launch, is_empty

if TYPE_CHECKING:
    from keysift.cuda.driver import DriverGpu, DriverKernel

# The words of a tape's head. Whoever sets `BUSY` may write the inputs, and play it. The label is for its owner.
BUSY, LABEL, INPUTS, INPUT_COUNT, PATCHES, PATCH_COUNT, CALLS, CALL_COUNT = range(8)
_STREAM_IN_CONFIG = 4
_APART = 1 << 44


@jit.helper
def play(tape: Any) -> Any:
    """Returns 0, or the status of the call that failed."""
    inputs, patches, calls = words_at(tape[INPUTS]), words_at(tape[PATCHES]), words_at(tape[CALLS])
    for at in range(0, 3 * tape[PATCH_COUNT], 3):
        words_at(patches[at])[0] = inputs[patches[at + 1]] + patches[at + 2]
    for number in range(tape[CALL_COUNT]):
        words = words_at(calls[number])
        status = call(words[0], (words[1], words[2], words[3], words[4])) & 0xFFFFFFFF
        if status:
            return status
    return 0


class Tape:
    def __init__(self, label: int, inputs: int, words: Any, sources: Any, calls: list[int]) -> None:
        """A word is an offset from its source: 0 is nothing, 1 the first word's address, 2 the first input."""
        start, patched = words.ctypes.data, np.flatnonzero(sources > 1)
        words[sources == 1] += start
        patches = np.stack([start + 8 * patched, sources[patched] - 2, words[patched]], 1)
        self._arrays = words, np.zeros(inputs, np.int64), patches, start + np.array(calls, np.int64)
        fields = [field for array in self._arrays[1:] for field in (array.ctypes.data, len(array))]
        self._head = np.array([0, label, *fields], np.int64)
        self.address: int = self._head.ctypes.data


class Recorder(Gpu):
    """Plans made for it can be recorded, but not run."""

    def __init__(self, gpu: DriverGpu) -> None:
        self.arch, self.multiprocessors = gpu.arch, gpu.multiprocessors
        self.max_shared, self.l2_bytes = gpu.max_shared, gpu.l2_bytes
        self._gpu = gpu
        self._start = 0
        self._words: list[int] = []
        self._calls: list[int] = []

    def record(self, label: int, launch: Callable[..., None], inputs: int) -> Tape:
        """Of `launch(*inputs)`, which may add constants to them and pass them on. Keep its plan alive with the tape.

        It runs twice, and how far a word moved says which input it follows.
        """
        takes = []
        for step in _APART, 0:
            self._start, self._words, self._calls = step, [], []
            self.call("cuCtxSetCurrent", self._gpu.context, 0, 0, 0)
            launch(*[step * (2 + number) for number in range(inputs)])
            takes.append(np.array(self._words, np.int64))
        return Tape(label, inputs, takes[1], (takes[0] - takes[1]) // _APART, self._calls)

    def store(self, *words: int) -> int:
        """Returns their address."""
        self._words += words
        return self._start + 8 * (len(self._words) - len(words))

    def call(self, function: str, *arguments: int) -> None:
        self._calls.append(self.store(self._gpu.address_of(function), *arguments))

    def load(self, path: str, *kernels: str) -> tuple[Kernel, ...]:
        return tuple(_RecordedKernel(self, kernel) for kernel in self._gpu.load(path, *kernels))

    def fill(self, stream: int, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self.call("cuMemsetD8Async", address, byte, nbytes, stream)

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.call("cuMemcpyDtoDAsync", target, source, nbytes, stream)


class _RecordedKernel(Kernel):
    def __init__(self, recorder: Recorder, kernel: DriverKernel) -> None:
        self._recorder, self._kernel = recorder, kernel

    def configure(self, grid: int | tuple[int, int], block: int, **options: Any) -> Launch:
        recorder, kernel = self._recorder, self._kernel
        config = kernel.config(grid, block, 0, **options)

        def launch(stream: int, *arguments: int) -> None:
            if not is_empty(grid):
                words = kernel.words_of(config)
                words[_STREAM_IN_CONFIG] = stream
                packed = recorder.store(*arguments)
                table = recorder.store(*[packed + offset for offset in kernel.offsets])
                recorder.call("cuLaunchKernelEx", recorder.store(*words), int(kernel.function), table, 0)

        return launch

    def resident_blocks(self, block: int, shared: int = 0, cluster: int = 1) -> int:
        return self._kernel.resident_blocks(block, shared, cluster)
