"""XLA's handler on a GPU. It is machine code that finds a call's program and replays it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from keysift.backends.base import EMPTY_ADDRESS
from keysift.backends.jax import hooks
from keysift.cpu import jit
from keysift.cpu.intrinsics import address_of_symbol, call, compare_and_swap, fetch_and_add, on_stack, words_at
from keysift.cuda.native_replay import BUSY, INPUT_COUNT, INPUTS, LABEL, replay


def _word(*fields: Any) -> int:
    return int(sum(field.offset for field in fields)) // 8


_API, _CONTEXT, _EXTENSION = _word(hooks.Frame.api), _word(hooks.Frame.context), _word(hooks.Frame.extension)
_OPERANDS, _RESULTS = _word(hooks.Frame.inputs, hooks.Buffers.items), _word(hooks.Frame.outputs, hooks.Buffers.items)
_RESULT_COUNT, _DATA = _word(hooks.Frame.outputs, hooks.Buffers.count), _word(hooks.Buffer.data)
_ATTRIBUTES, _VALUE = _word(hooks.Frame.attributes, hooks.Attributes.items), _word(hooks.Scalar.value)
_GET_STREAM, _GET_DEVICE = _word(hooks.Api.get_stream), _word(hooks.Api.get_device)
_QUERY_BYTES = ctypes.sizeof(hooks.Query)

_SYMBOL = "keysift_xla_programs"
_RECENT = 4096
"""The symbol names this many addresses of programs, each at its label modulo that, and then those of two callbacks."""
_FETCH, _REPORT = _RECENT, _RECENT + 1


@jit.helper
def _ask(frame: Any, question: int, query: Any) -> Any:
    """Returns an error or 0, and leaves the answer in the last word of `query`."""
    words = words_at(query)
    words[0], words[1], words[2], words[3] = _QUERY_BYTES, 0, frame[_CONTEXT], 0
    return call(words_at(frame[_API])[question], (query,))


def _handle(address: int) -> Any:
    """A program's inputs are the stream, then the addresses of the results, then those of the operands that it uses."""
    frame, shared, query = words_at(address), words_at(address_of_symbol(_SYMBOL)), on_stack(4)
    if frame[_EXTENSION] and call(shared[_REPORT], (address, 0)) == 0:
        return 0
    error = _ask(frame, _GET_DEVICE, query)
    ordinal = words_at(query)[3]
    error = error or _ask(frame, _GET_STREAM, query)
    if error:
        return error
    label = words_at(words_at(words_at(frame[_ATTRIBUTES])[0])[_VALUE])[0] + ordinal
    found = shared[label % _RECENT]
    if found == 0 or words_at(found)[LABEL] != label:
        found = call(shared[_FETCH], (address, ordinal))
        if found < 0:
            return -found
        shared[label % _RECENT] = found

    program, results = words_at(found), frame[_RESULT_COUNT]
    while compare_and_swap(program, BUSY, 0, 1):
        pass
    inputs = words_at(program[INPUTS])
    inputs[0] = words_at(query)[3]
    for i in range(program[INPUT_COUNT] - 1):
        buffer = words_at(frame[_RESULTS])[i] if i < results else words_at(frame[_OPERANDS])[i - results]
        inputs[1 + i] = words_at(buffer)[_DATA] or EMPTY_ADDRESS
    status = replay(program)
    fetch_and_add(program, BUSY, -1)
    return call(shared[_REPORT], (address, status)) if status else 0


@functools.cache
def handler(program_for: Callable[[int, int], int]) -> Any:
    """`program_for(attribute, ordinal)` gives the address of a lasting program, labelled with the sum of the two."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

    def fetch(address: int, ordinal: int) -> int:
        """Returns a program, or minus an error."""
        frame = hooks.Frame.from_address(address)
        try:
            return program_for(hooks.attribute(frame), ordinal)
        except BaseException as error:
            return -hooks.new_error(frame, error)

    def report(address: int, status: int) -> int:
        """Returns the error for a driver's status. Without a status, it returns 0 if XLA only wanted metadata."""
        frame = hooks.Frame.from_address(address)
        if status:
            return hooks.new_error(frame, RuntimeError(f"the CUDA driver reported error {status}"))
        return not hooks.answers_metadata(frame)

    callbacks, shared = (signature(fetch), signature(report)), np.zeros(_RECENT + 2, np.int64)
    shared[_FETCH:] = [ctypes.cast(callback, ctypes.c_void_p).value or 0 for callback in callbacks]
    binding.add_symbol(_SYMBOL, shared.ctypes.data)
    compiled = jit.callback(_handle, numba.int64(numba.int64)).ctypes
    compiled.needs = callbacks, shared
    return compiled
