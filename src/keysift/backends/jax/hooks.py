"""Every use of JAX's undocumented names, and the C structures of XLA's `xla/ffi/api/c_api.h`, as far as they are read.

If a release changes what keysift cannot do without, the error says which version to install.
"""

from __future__ import annotations

import ctypes
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

from keysift.errors import unsupported_release

_INTERNAL_ERROR = 13
_METADATA = 1
VERSION = 0, 4
"""The newest version that these structures were compared with. XLA refuses a handler whose version it has dropped."""


def _struct(**fields: Any) -> Any:
    """Every structure begins with its size and a pointer to extensions."""
    head = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Struct", (ctypes.Structure,), {"_fields_": [*head, *fields.items()]})


Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
Version = _struct(major=c_int, minor=c_int)
Api = _struct(
    version=Version,
    internal=c_void_p,
    create_error=Function,
    skipped=c_void_p * 3,
    get_stream=Function,
    also_skipped=c_void_p * 12,
    get_device=Function,
)
Buffer = _struct(dtype=c_int, data=c_int64)
Buffers = _struct(count=c_int64, types=c_void_p, items=POINTER(c_int64))


class Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(Scalar)))
Frame = _struct(api=POINTER(Api), context=c_void_p, stage=c_int, inputs=Buffers, outputs=Buffers, attributes=Attributes)
Query = _struct(context=c_void_p, answer=c_int64)
"""A query asks for the stream, or for the device's 32-bit ordinal."""
NewError = _struct(message=c_char_p, code=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version), ("traits", ctypes.c_uint32))


class _MetadataQuery(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


def answers_metadata(frame: Any) -> bool:
    """Answers and returns true if XLA only asks what the handler is."""
    if not frame.extension or (query := _MetadataQuery.from_address(frame.extension)).type != _METADATA:
        return False
    metadata, theirs = query.metadata[0], frame.api[0].version
    metadata.version, metadata.traits = theirs, 0
    metadata.version.major, metadata.version.minor = min(VERSION, (theirs.major, theirs.minor))
    return True


def attribute(frame: Any) -> int:
    """Returns the call's only attribute, an int64."""
    return int(frame.attributes.items[0][0].value[0])


def new_error(frame: Any, error: BaseException) -> int:
    """Makes the XLA error that a handler returns."""
    message = f"keysift: {type(error).__name__}: {error}".encode()
    request = NewError(ctypes.sizeof(NewError), None, message, _INTERNAL_ERROR)
    return int(frame.api[0].create_error(ctypes.addressof(request)))


def unsupported(cause: object) -> RuntimeError:
    return unsupported_release("jax", jax.__version__, "0.12", cause)


def varying_axes(array: Any) -> Any:
    """Returns the axes of a `shard_map` along which an array differs between devices."""
    try:
        return jax.typeof(array).manual_axis_type.varying
    except AttributeError as error:
        raise unsupported(error) from error


def flattens_for_dispatch() -> bool:
    """Returns whether the calling pytree rule gives the structure in which `jit` will return all its later results.

    If this name goes, a compiled function that returns a container waits for the device.
    """
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name == "reflatten_outputs_for_dispatch"


def is_unfit_export(context: Any, target: str) -> bool:
    """Returns whether `jax.export` is lowering with symbolic shapes, or without a waiver for a custom call's target.

    A lowering rule is not told of waivers, so they are read from the stack. If these names go, JAX's own check remains.
    """
    try:
        module = context.module_context
        if not module.lowering_parameters.for_export:
            return False
        frames = [frame for frame, _ in traceback.walk_stack(None) if ".export." in frame.f_globals.get("__name__", "")]
        checks = [check for frame in frames for check in frame.f_locals.get("disabled_checks", ())]
        return bool(module.shape_poly_state.dim_vars) or not any(c.is_custom_call() in (target, "ALL") for c in checks)
    except AttributeError:
        return False
