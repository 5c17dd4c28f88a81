"""Lets XLA run an operation, through handlers for its foreign function interface that need no compiler."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax

from keysift.backends.base import EMPTY_ADDRESS
from keysift.backends.jax import hooks
from keysift.core import cache, dtypes
from keysift.core.operation import Buffer, Operation, Spec
from keysift.cuda.plan import Plan

if TYPE_CHECKING:
    from keysift.cuda.native_replay import Program

TARGET = "keysift"


class Call:
    """One operation on fixed shapes. XLA's operands are the inputs that are present; its results are the `updated`
    first inputs, the outputs that are present, and any workspace, which is sized for the GPU `ordinal`.
    """

    def __init__(
        self, operation: Operation, options: Any, inputs: Sequence[Spec | None], updated: int, scalars: Sequence[Any],
        ordinal: int | None,
    ) -> None:  # fmt: skip
        _register_for_gpus()
        self.operation, self.options, self.inputs, self.scalars = operation, options, inputs, scalars
        self.outputs = operation.results(options, *inputs)
        self._workspace = 0 if ordinal is None else Plan(_get_gpu(ordinal), operation, options, *inputs).workspace
        workspace = Spec((self._workspace,), dtypes.UINT8) if self._workspace else None
        self.results = list(filter(None, (*inputs[:updated], *self.outputs, workspace)))
        self._buffers = len(self.results) + len(list(filter(None, inputs)))
        operands, results = itertools.count(len(self.results) + updated), itertools.count(updated)
        self._positions = [
            *range(updated),
            *(spec and next(operands) for spec in inputs[updated:]),
            *(spec and next(results) for spec in (*self.outputs, workspace)),
        ]
        self._programs: dict[int, Program] = {}
        # The name follows from the call alone, so that JAX's own compilation cache stays valid between processes.
        self.name = int(cache.digest(operation, options, inputs, updated, scalars, workspace)[:15], 16)
        _calls.setdefault(self.name, self)

    def addresses(self, frame: Any) -> list[int]:
        """Returns the addresses of the inputs and the outputs, with 0 for those that are absent."""
        buffers = frame.outputs.items[: frame.outputs.count] + frame.inputs.items[: frame.inputs.count]
        data = [hooks.Buffer.from_address(buffer).data or EMPTY_ADDRESS for buffer in buffers]
        return [0 if position is None else data[position] for position in self._positions[:-1]]

    def run_on_cpu(self, frame: Any) -> None:
        pairs = zip(self.addresses(frame), (*self.inputs, *self.outputs), strict=True)
        with _default_float_mode():
            self.operation.cpu(self.options, *[spec and Buffer(at, spec) for at, spec in pairs], *self.scalars)

    def program(self, ordinal: int) -> Program:
        """Returns a GPU's program. It takes the stream, and then the addresses of XLA's results and operands."""
        from keysift.cuda.native_replay import Program

        if ordinal not in self._programs:
            gpu = _get_gpu(ordinal)
            plan = Plan(gpu, self.operation, self.options, *self.inputs)
            if plan.workspace > self._workspace:
                raise RuntimeError(
                    f"{self.operation} was traced for another device, with {self._workspace} bytes of workspace where "
                    f"this GPU needs {plan.workspace}; call it under `jax.default_device` of the GPU with its inputs"
                )
            *arrays, workspace = [None if position is None else 1 + position for position in self._positions]
            origins, label = [0, workspace, *arrays], self.name + ordinal
            self._programs[ordinal] = Program(plan, gpu.context, label, 1 + self._buffers, origins, self.scalars)
        return self._programs[ordinal]


_calls: dict[int, Call] = {}
_recording = threading.Lock()


def _get_gpu(ordinal: int) -> Any:
    from keysift.cuda.driver import get_gpu

    return get_gpu(ordinal)


def _call_named(name: int) -> Call:
    if name not in _calls:
        raise RuntimeError(
            "this program was compiled in another process, and holds only the names of its keysift calls; "
            "trace the function here with `jax.jit`, whose persistent compilation cache saves the compile"
        )
    return _calls[name]


def _program_for(name: int, ordinal: int) -> int:
    with _recording:
        return _call_named(name).program(ordinal).address


def _register(handler: Any, platform: str) -> None:
    try:
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)
    except jax.errors.JaxRuntimeError as error:
        cause = f"it refused a handler for version {hooks.VERSION} of XLA's foreign function interface"
        raise hooks.unsupported(cause) from error


@functools.cache
def _register_for_gpus() -> None:
    try:
        jax.local_devices(backend="cuda")
    except RuntimeError:
        return
    from keysift.backends.jax import xla_gpu

    _register(xla_gpu.handler(_program_for), "CUDA")


@functools.cache
def _math_library() -> ctypes.CDLL:
    return ctypes.CDLL({"win32": "ucrtbase", "darwin": "libm.dylib"}.get(sys.platform, "libm.so.6"))


@functools.cache
def _default_float_environment() -> Any:
    environment = ctypes.create_string_buffer(64)
    _math_library().fegetenv(environment)
    return environment


@contextlib.contextmanager
def _default_float_mode() -> Iterator[None]:
    """XLA's threads flush subnormal floats to zero, which would change results."""
    library, theirs = _math_library(), ctypes.create_string_buffer(64)
    library.fegetenv(theirs)
    library.fesetenv(_default_float_environment())
    try:
        yield
    finally:
        library.fesetenv(theirs)


@hooks.Function
def _handle_on_cpu(address: int) -> int | None:
    frame = hooks.Frame.from_address(address)
    try:
        if not hooks.answers_metadata(frame):
            _call_named(hooks.attribute(frame)).run_on_cpu(frame)
    except BaseException as error:
        return hooks.new_error(frame, error)
    return None


@atexit.register
def _finish_queued_work() -> None:
    """A handler that started while the interpreter shuts down would abort the process."""
    for array in jax.live_arrays() if _calls else ():
        with contextlib.suppress(Exception):
            array.block_until_ready()


_default_float_environment()
_register(_handle_on_cpu, "cpu")
