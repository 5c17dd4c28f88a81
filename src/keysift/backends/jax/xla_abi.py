"""XLA's foreign function interface: the stable C structures of `xla/ffi/api/c_api.h`, as far as they are read."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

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
"""For the stream, or for the device's 32-bit ordinal."""
NewError = _struct(message=c_char_p, code=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version), ("traits", ctypes.c_uint32))


class _MetadataQuery(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


def answers_metadata(frame: Any) -> bool:
    """Whether XLA only asks what the handler is; if so, it has been told."""
    if not frame.extension or (query := _MetadataQuery.from_address(frame.extension)).type != _METADATA:
        return False
    metadata, theirs = query.metadata[0], frame.api[0].version
    metadata.version, metadata.traits = theirs, 0
    metadata.version.major, metadata.version.minor = min(VERSION, (theirs.major, theirs.minor))
    return True


def attribute(frame: Any) -> int:
    """The only one, an int64."""
    return int(frame.attributes.items[0][0].value[0])


def new_error(frame: Any, error: BaseException) -> int:
    """For a handler to return."""
    message = f"keysift: {type(error).__name__}: {error}".encode()
    request = NewError(ctypes.sizeof(NewError), None, message, _INTERNAL_ERROR)
    return int(frame.api[0].create_error(ctypes.addressof(request)))
