"""Lets XLA run an operation: a handler for its foreign function interface, written with ctypes so that no
compiler is needed. The structures follow the stable C ABI of `xla/ffi/api/c_api.h`, as far as they are read.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

from keysift.runtime import cache
from keysift.runtime.operation import Buffer, Operation, Plan, Spec

TARGET = "keysift"
_INTERNAL_ERROR = 13


def _struct(**fields: Any) -> Any:
    """Every structure begins with its size and a pointer to extensions."""
    head = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Struct", (ctypes.Structure,), {"_fields_": [*head, *fields.items()]})


_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_Version = _struct(major=c_int, minor=c_int)
_Api = _struct(
    version=_Version,
    internal=c_void_p,
    create_error=_Function,
    skipped=c_void_p * 3,
    get_stream=_Function,
    also_skipped=c_void_p * 12,
    get_device=_Function,
)
_Buffer = _struct(dtype=c_int, data=c_int64, rank=c_int64, shape=POINTER(c_int64))
_Buffers = _struct(count=c_int64, types=c_void_p, items=POINTER(c_int64))
_DATA = ctypes.cast(_Buffer.data.offset, POINTER(c_int64))
"""`_DATA[address >> 3]` is the data of the `_Buffer` at an address, at a fraction of the cost of making one."""


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


_Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Scalar)))
_Frame = _struct(
    api=POINTER(_Api), context=c_void_p, stage=c_int, inputs=_Buffers, outputs=_Buffers, attributes=_Attributes
)
_StreamQuery = _struct(context=c_void_p, stream=c_int64)
_DeviceQuery = _struct(context=c_void_p, ordinal=c_int)
_NewError = _struct(message=c_char_p, code=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))


class _MetadataQuery(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


class Call:
    """One operation on fixed shapes. XLA's operands are the inputs that are present; its results are the `updated`
    first inputs, the outputs that are present, and the workspace.
    """

    def __init__(
        self, operation: Operation, options: Any, inputs: Sequence[Spec | None], updated: int, scalars: Sequence[Any]
    ) -> None:
        self.operation, self.options, self.inputs, self.scalars = operation, options, inputs, scalars
        self.updated = updated
        self.outputs = operation.results(options, *inputs)
        self._plans: dict[int, Plan] = {}
        self._operands = sum(spec is not None for spec in inputs)
        self._results = updated + sum(spec is not None for spec in self.outputs) + 1
        self._absent = [position for position, spec in enumerate((*inputs, *self.outputs)) if spec is None]
        # The name follows from the call alone, so that JAX's own compilation cache stays valid between processes.
        self.name = int(cache.digest(operation, options, inputs, updated, scalars)[:15], 16)
        _calls[self.name] = self

    def plan(self, ordinal: int) -> Plan:
        if ordinal not in self._plans:
            from keysift.runtime.driver import get_gpu

            self._plans[ordinal] = self.operation.plan(get_gpu(ordinal), self.options, *self.inputs)
        return self._plans[ordinal]

    def addresses(self, frame: Any) -> tuple[list[int], int]:
        """Those of all inputs and outputs, 0 where absent; and that of the workspace."""
        results = frame.outputs.items[: self._results]
        buffers = results[: self.updated] + frame.inputs.items[self.updated : self._operands] + results[self.updated :]
        *addresses, workspace = [_DATA[buffer >> 3] for buffer in buffers]
        for position in self._absent:
            addresses.insert(position, 0)
        return addresses, workspace

    def require_workspace(self, frame: Any, nbytes: int) -> None:
        """XLA's buffer was sized while tracing, for the default device, which need not be the one that runs."""
        given = _Buffer.from_address(frame.outputs.items[self._results - 1]).shape[0]
        if given < nbytes:
            raise RuntimeError(
                f"{self.operation} was traced for another device, with {given} bytes of workspace where this GPU "
                f"needs {nbytes}; call it under `jax.default_device` of the GPU that holds its inputs"
            )


_calls: dict[int, Call] = {}


def _run_on_cpu(call: Call, frame: Any) -> None:
    pairs = zip(call.addresses(frame)[0], (*call.inputs, *call.outputs), strict=True)
    with _default_float_mode():
        call.operation.cpu(call.options, *[spec and Buffer(address, spec) for address, spec in pairs], *call.scalars)


def _run_on_gpu(call: Call, frame: Any) -> None:
    api, context = frame.api[0], frame.context
    stream = _StreamQuery(ctypes.sizeof(_StreamQuery), None, context)
    device = _DeviceQuery(ctypes.sizeof(_DeviceQuery), None, context)
    if api.get_stream(ctypes.addressof(stream)) or api.get_device(ctypes.addressof(device)):
        raise RuntimeError("XLA did not name its stream and device")
    addresses, workspace = call.addresses(frame)
    plan = call.plan(device.ordinal)
    if plan.workspace:
        call.require_workspace(frame, plan.workspace)
    plan.launch(stream.stream, workspace, *addresses, *call.scalars)


@functools.cache
def _math_library() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m") if sys.platform != "linux" else "libm.so.6")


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


def _handler(run: Any) -> Any:
    def handle(address: int) -> Any:
        frame = _Frame.from_address(address)
        if frame.extension and (query := _MetadataQuery.from_address(frame.extension)).type == 1:
            metadata = query.metadata[0]
            metadata.version, metadata.traits = frame.api[0].version, 0
            return None
        try:
            run(_calls[frame.attributes.items[0][0].value[0]], frame)
        except BaseException as error:
            message = f"keysift: {type(error).__name__}: {error}".encode()
            request = _NewError(ctypes.sizeof(_NewError), None, message, _INTERNAL_ERROR)
            return frame.api[0].create_error(ctypes.addressof(request))
        return None

    return _Function(handle)


@atexit.register
def _finish_queued_work() -> None:
    """A handler that started while the interpreter shuts down would abort the process."""
    for array in jax.live_arrays() if _calls else ():
        with contextlib.suppress(Exception):
            array.block_until_ready()


_default_float_environment()
_HANDLERS = {"cpu": _handler(_run_on_cpu), "CUDA": _handler(_run_on_gpu)}
for _platform, _function in _HANDLERS.items():
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_function), platform=_platform)
