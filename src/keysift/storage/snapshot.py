"""A container's logical contents as a header and arrays: what files and pickles both hold."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keysift.backends import Array, Backend, backend_of, backend_on
from keysift.backends.library import LIBRARIES
from keysift.core import dtypes
from keysift.errors import FormatError
from keysift.storage import settings

VERSION = 2
"""The newest format. Version 2 added bool keys, pair priorities and indexers that evict."""
CLASSES: dict[str, Any] = {}
"""The containers, which register themselves here under their saved names."""
_MAX_CAPACITY = 2**36  # More entries than any one device holds.


class Snapshot(NamedTuple):
    header: dict[str, Any]
    contents: dict[str, Array]


def lowest_version(options: dict[str, Any]) -> int:
    """Returns the oldest format that holds a container with these settings, so that older releases can read it."""
    has_pair_priorities = "largest" in options and "key_shape" in options
    return 2 if has_pair_priorities or options.get("key_dtype") is dtypes.BOOL or options.get("evict") else 1


def take(container: Any) -> Snapshot:
    if not hasattr(container, "_snapshot"):
        raise TypeError(f"c must be a keysift container, got {type(container).__name__}")
    name, library, options, contents = container._snapshot()
    header = {
        "version": max(lowest_version(options), LIBRARIES[library or "numpy"].file_version),
        "container": name,
        "library": library,
        "settings": {key: settings.encode(value) for key, value in options.items()},
    }
    return Snapshot(header, contents)


def backend_for(header: dict[str, Any], device: Any) -> Backend | None:
    """Returns where a snapshot is to be restored; `None` for a container that has no library yet."""
    device = LIBRARIES[header["library"] or "numpy"].default_device if device is None else device
    if header["library"] is None and str(device) == "cpu":
        return None
    return backend_on(header["library"], device)


def restore(snapshot: Snapshot, backend: Backend | None) -> Any:
    """Returns the container. The snapshot's arrays are in `backend` already."""
    header, contents = snapshot
    options = {key: settings.decode(value, header["library"]) for key, value in header["settings"].items()}
    if (options.get("capacity") or 0) > _MAX_CAPACITY:
        raise ValueError(f"no device holds a capacity of {options['capacity']}")
    return CLASSES[header["container"]]._restore(options, contents, backend)


def _is_known(name: str) -> bool:
    """A name such as `jax.HashMap` is registered when keysift's package for that library is imported."""
    package = name.partition(".")[0]
    if package in LIBRARIES and importlib.util.find_spec(f"keysift.{package}"):
        importlib.import_module(f"keysift.{package}")
    return name in CLASSES


def parse_header(text: str | None, source: str) -> dict[str, Any]:
    if text is None:
        raise FormatError(f"{source} is a safetensors file, but not one that keysift saved")
    with reading(source):
        header: dict[str, Any] = json.loads(text)
        if header["version"] > VERSION:
            raise FormatError(
                f"{source} has format version {header['version']}, and this keysift reads up to {VERSION}; upgrade it"
            )
        if header["version"] < 1 or not _is_known(header["container"]):
            raise ValueError(f"unknown container {header['container']!r} of version {header['version']}")
        if header["library"] not in (None, *LIBRARIES):
            raise ValueError(f"unknown library {header['library']!r}")
    return header


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """Turns the faults that malformed data causes into `FormatError`."""
    try:
        yield
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise FormatError(f"{source} is damaged: {reason}") from error


def to_tensors(snapshot: Snapshot) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """Returns the tensors and metadata of a safetensors file.

    A dtype that NumPy lacks is stored as a last axis of bytes.

    It empties the snapshot as it goes, so that a GPU's copy of each array is gone before the next one is fetched.
    """
    tensors, as_bytes = {}, {}
    for name in list(snapshot.contents):
        array = snapshot.contents.pop(name)
        backend = backend_of(array, name)
        dtype = backend.dtype(array)
        if dtype.kind == "o" or dtype is dtypes.BFLOAT16:
            as_bytes[name] = settings.encode(dtype)["dtype"]
            if not backend.has_own_dtypes:
                backend, array = backend_on(None, "cpu"), backend.to_numpy(array)
            array = backend.view(array.reshape(*array.shape, 1), dtypes.UINT8)
        tensors[name] = np.asarray(backend.to_numpy(array), order="C")
    header = json.dumps({**snapshot.header, "as_bytes": as_bytes})
    return tensors, {"keysift": header, "crc32": _checksum(header, tensors)}


def from_tensors(tensors: dict[str, NDArray[Any]], metadata: dict[str, str], device: Any, source: str) -> Any:
    header = parse_header(metadata.get("keysift"), source)
    if metadata.get("crc32") != _checksum(metadata["keysift"], tensors):
        raise FormatError(f"{source} is damaged: its checksum does not match its contents")
    backend = backend_for(header, device)
    host = backend if backend and backend.has_own_dtypes else backend_on(None, "cpu")
    contents = {}
    for name in list(tensors) if backend and host else ():
        assert backend and host
        array = host.asarray(tensors.pop(name), name)
        with reading(source):
            if name in header["as_bytes"]:
                dtype = settings.decode_dtype(header["as_bytes"][name], header["library"])
                if array.shape[-1] != dtype.size or host.dtype(array) is not dtypes.UINT8:
                    raise ValueError(f"{name} does not hold the bytes of {dtype}")
                array = host.view(array, dtype).reshape(array.shape[:-1])
        contents[name] = backend.asarray(array, name)
    with reading(source):
        return restore(Snapshot(header, contents), backend)


def _checksum(header: str, tensors: dict[str, NDArray[Any]]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(json.dumps([name, tensor.dtype.name, tensor.shape]).encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return str(checksum)
