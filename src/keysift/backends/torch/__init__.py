"""PyTorch tensors: eager, on a GPU and traced. Dynamo follows `import` statements, so they load the other files."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from keysift.backends.library import Library
from keysift.backends.torch.hooks import is_compiling, is_symbolic
from keysift.core import dtypes

_backends: dict[Any, Any] = {}


class Torch(Library):
    name, array_class, pickles_arrays = "torch", "Tensor", True

    def backend_of(self, value: Any, name: str) -> Any:
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        if not ((is_plain := type(value) is torch.Tensor) or isinstance(value, torch.Tensor)):
            if isinstance(value, torch.fx.Proxy):
                raise TypeError(f"{name} comes from `torch.fx.symbolic_trace`, which has no shapes; use `torch.export`")
            return None
        if is_compiling() or (not is_plain and is_symbolic(value)):
            from keysift.backends.torch.traced import TracedTorchBackend

            return TracedTorchBackend(value.device, name)
        backend = _backends.get(value.device)
        if backend is None:
            from keysift.backends.torch.devices import backend_for

            backend = _backends[value.device] = backend_for(value.device, name)
        return backend

    def backend_on(self, device: Any) -> Any:
        try:
            from keysift.backends.torch.devices import as_device, backend_for
        except ImportError as error:
            raise RuntimeError(f"device={device!r} needs PyTorch here: install it with `pip install torch`") from error
        return backend_for(as_device(device), "device")

    def is_implied(self, device: Any, dtypes: Sequence[Any]) -> bool:
        return self.is_instance(device, "device") or any(self.is_instance(dtype, "dtype") for dtype in dtypes)

    def own_dtype(self, name: Any) -> dtypes.DType:
        import torch

        native = vars(torch)[name]
        if not isinstance(native, torch.dtype):
            raise ValueError(f"{name!r} is not a dtype")
        return dtypes.opaque(native, native.itemsize)

    def new_handle(self, container: Any) -> Any:
        from keysift.backends.torch.eager import new_handle

        if is_compiling():
            from keysift.backends.torch.traced import require_traceable

            require_traceable(f"making a PyTorch {type(container).__name__}")
        return new_handle(container)


def trace_method(*call: Any) -> Any:
    """Puts a call of a container's method into the graph of the tracer that `is_compiling` saw."""
    from keysift.backends.torch import compiling

    return compiling.trace(*call)
