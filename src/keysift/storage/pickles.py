"""Containers in pickles, in a form that a default `torch.load` accepts."""

from __future__ import annotations

import functools
import importlib.util
import json
import re
import sys
from typing import Any

from keysift.backends import backend_on
from keysift.core.dtypes import SIGNED, UNSIGNED
from keysift.errors import FormatError
from keysift.storage import snapshot


def reduce(container: Any, as_tensors: bool = True) -> tuple[Any, ...]:
    taken = snapshot.take(container)
    if as_tensors and taken.header["library"] == "torch" and taken.contents:
        # As tensors, so that `map_location` moves them. PyTorch cannot unpickle wide unsigned ones.
        backend, contents = container._backend, dict(taken.contents)
        unsigned = [name for name, tensor in contents.items() if backend.dtype(tensor).kind == "u"]
        for name in unsigned:
            contents[name] = backend.view(contents[name], SIGNED[backend.dtype(contents[name]).size])
        return rebuild, (json.dumps({**taken.header, "as_signed": unsigned}), contents)
    from safetensors.numpy import save

    tensors, metadata = snapshot.to_tensors(taken)
    device: Any = container.device or "cpu"
    device = f"{device.platform}:{device.local_hardware_id}" if hasattr(device, "platform") else str(device)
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
        if parsed["library"] != "torch":
            raise ValueError(f"it holds tensors, but names the library {parsed['library']}")
    backend = backend_on("torch", device)
    with snapshot.reading("the pickle"):
        taken = {name: backend.asarray(tensor, name) for name, tensor in contents.items()}
        for name in parsed.get("as_signed", ()):
            taken[name] = backend.view(taken[name], UNSIGNED[backend.dtype(taken[name]).size])
        return snapshot.restore(snapshot.Snapshot(parsed, taken), backend)


def _allow(torch: Any) -> None:
    torch.serialization.add_safe_globals([rebuild])


class _AfterTorchImport:
    """Calls `_allow` when PyTorch has been imported, and then leaves `sys.meta_path`."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_allow(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _allow(module)

        spec.loader.exec_module = execute_and_allow
        return spec


def allow_in_torch_load() -> None:
    """`torch.load` calls only functions on its list. Put `rebuild` there now, or once PyTorch is imported."""
    if hasattr(sys.modules.get("torch"), "serialization"):
        _allow(sys.modules["torch"])
    else:
        sys.meta_path.insert(0, _AfterTorchImport())
