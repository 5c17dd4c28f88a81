"""Containers in pickles, in a form that a default `torch.load` accepts."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from keysift.backends import backend_on
from keysift.backends.library import LIBRARIES
from keysift.core.dtypes import SIGNED, UNSIGNED
from keysift.errors import FormatError
from keysift.storage import snapshot


def reduce(container: Any, as_tensors: bool = True) -> tuple[Any, ...]:
    taken = snapshot.take(container)
    library = taken.header["library"]
    if as_tensors and library and LIBRARIES[library].pickles_arrays and taken.contents:
        # They stay tensors, so that `map_location` moves them. PyTorch cannot unpickle wide unsigned ones.
        backend, contents = container._backend, dict(taken.contents)
        unsigned = [name for name, tensor in contents.items() if backend.dtype(tensor).kind == "u"]
        for name in unsigned:
            contents[name] = backend.view(contents[name], SIGNED[backend.dtype(contents[name]).size])
        return rebuild, (json.dumps({**taken.header, "as_signed": unsigned}), contents)
    from safetensors.numpy import save

    tensors, metadata = snapshot.to_tensors(taken)
    device = LIBRARIES[library].device_name(container.device or "cpu") if library else "cpu"
    return rebuild, (metadata["keysift"], save(tensors), metadata["crc32"], device)


@functools.cache
def send_as_bytes(cls: type) -> None:
    """PyTorch lends tensors to a worker process, and a snapshot's would be gone before the worker reads them."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(cls, functools.partial(reduce, as_tensors=False))


def rebuild(header: str, contents: Any, checksum: str = "", device: str = "cpu") -> Any:
    """Pickles name this function, so its name and arguments are part of the saved format."""
    if isinstance(contents, bytes):
        from safetensors import SafetensorError
        from safetensors.numpy import load

        try:
            with snapshot.reading("the pickle"):
                tensors = load(contents)
                if not (isinstance(header, str) and re.fullmatch(r"(cpu|cuda|gpu)(:\d+)?", device)):
                    raise ValueError(f"it lacks a header, or names the device {device!r}")
        except SafetensorError as error:
            raise FormatError(f"the pickle is damaged: {error}") from error
        return snapshot.from_tensors(tensors, {"keysift": header, "crc32": checksum}, device, "the pickle")
    parsed = snapshot.parse_header(header, "the pickle")
    with snapshot.reading("the pickle"):
        device = [*contents.values()][0].device  # noqa: RUF015 (`next` would raise StopIteration)
        if not (parsed["library"] and LIBRARIES[parsed["library"]].pickles_arrays):
            raise ValueError(f"it holds tensors, but names the library {parsed['library']}")
    backend = backend_on(parsed["library"], device)
    with snapshot.reading("the pickle"):
        taken = {name: backend.asarray(tensor, name) for name, tensor in contents.items()}
        for name in parsed.get("as_signed", ()):
            taken[name] = backend.view(taken[name], UNSIGNED[backend.dtype(taken[name]).size])
        return snapshot.restore(snapshot.Snapshot(parsed, taken), backend)
