"""Replays a launch recording from machine code, so that a compiled loop never enters Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keysift.cpu import jit
from keysift.cpu.intrinsics import call, words_at
from keysift.cuda import driver
from keysift.cuda.plan import Plan, evaluate
from keysift.cuda.recording import LaunchRecording

# These are the words of a program's head. Whoever sets `BUSY` may write the inputs, and replay it.
BUSY, LABEL, INPUTS, INPUT_COUNT, PATCHES, PATCH_COUNT, CALLS, CALL_COUNT = range(8)


@jit.helper
def replay(program: Any) -> Any:
    """Returns 0, or the status of the call that failed."""
    inputs, patches, calls = words_at(program[INPUTS]), words_at(program[PATCHES]), words_at(program[CALLS])
    for at in range(0, 3 * program[PATCH_COUNT], 3):
        words_at(patches[at])[0] = inputs[patches[at + 1]] + patches[at + 2]
    for at in range(0, 2 * program[CALL_COUNT], 2):
        words = words_at(calls[at + 1])
        status = call(calls[at], (words[0], words[1], words[2], words[3])) & 0xFFFFFFFF
        if status:
            return status
    return 0


class Program:
    """A plan in the form that `replay` reads, from `address`. It first makes the GPU's context current."""

    def __init__(
        self, plan: Plan, context: int, label: int, inputs: int, origins: Sequence[int | None], scalars: Sequence[Any]
    ) -> None:
        """`origins` gives the input that supplies each source before the scalars. The label is for the owner."""
        recording = LaunchRecording(plan)
        recording.calls.insert(0, ("cuCtxSetCurrent", len(recording.words)))
        recording.words += context, 0, 0, 0
        self._memory = recording.new_memory()
        start, constants, patches = self._memory.buffer_info()[0], (*[0] * len(origins), *scalars), []
        for at, symbol in recording.symbols:
            if symbol.source < len(origins) and origins[symbol.source] is not None:
                patches.append((start + 8 * at, origins[symbol.source], symbol.offset))
            else:
                self._memory[at] = evaluate(symbol, constants)
        calls = [(driver.address_of(function), start + 8 * at) for function, at in recording.calls]
        self._arrays = np.zeros(inputs, np.int64), np.array(patches, np.int64), np.array(calls, np.int64)
        fields = [field for array in self._arrays for field in (array.ctypes.data, len(array))]
        self._head = np.array([0, label, *fields], np.int64)
        self.address: int = self._head.ctypes.data
