"""Finds the backend of an array, and reads `device=` and `dtype=` arguments, without importing any library."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np

from keysift.backends import numpy as on_numpy
from keysift.backends.base import Backend
from keysift.core.dtypes import BY_NAME, DType

_torch_backends: dict[Any, Backend] = {}


def backend_of(value: Any, name: str) -> Backend:
    """Where an argument lives. Lists, numbers, columns and frames count as NumPy."""
    torch = sys.modules.get("torch")
    if torch is not None and ((is_plain := type(value) is torch.Tensor) or isinstance(value, torch.Tensor)):
        if _is_tracing(torch) or (not is_plain and _is_symbolic(torch, value)):
            from keysift.backends.torch.traced import TracedTorchBackend

            return TracedTorchBackend(value.device, name)
        backend = _torch_backends.get(value.device)
        if backend is None:
            from keysift.backends.torch import eager as on_torch

            backend = _torch_backends[value.device] = on_torch.backend_of(value, name)
        return backend
    if _is_instance(value, "jax", "Array"):
        from keysift.backends.jax import backend as on_jax

        return on_jax.backend_of(value, name)
    if torch is not None and type(value) is not np.ndarray and isinstance(value, torch.fx.Proxy):
        raise TypeError(f"{name} comes from `torch.fx.symbolic_trace`, which has no shapes; use `torch.export`")
    return on_numpy.backend_of(value, name)


def is_compiling() -> bool:
    """Whether one of PyTorch's tracers is following the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and _is_tracing(torch)


def _is_tracing(torch: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return True
    if not (torch.utils._python_dispatch._is_in_torch_dispatch_mode or torch._C._is_tracing()):
        return False
    from keysift.backends.torch.traced import is_recording

    return is_recording()


def _is_symbolic(torch: Any, tensor: Any) -> bool:
    """Whether a subclass is one that `torch.export` or `make_fx` traces with, or wraps such."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    from torch._subclasses import fake_tensor, functional_tensor

    return isinstance(tensor, functional_tensor.FunctionalTensor) or fake_tensor.is_fake(tensor)


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def implied_library(device: Any, *dtypes: Any) -> str | None:
    """The library that a constructor's `device` and dtypes settle, if any."""
    if _is_instance(device, "torch", "device") or any(_is_instance(dtype, "torch", "dtype") for dtype in dtypes):
        return "torch"
    if _is_instance(device, "jax", "Device"):
        return "jax"
    if device is None or (isinstance(device, str) and device == "cpu"):
        return None
    return "torch"


def backend_on(library: str, device: Any) -> Backend:
    """A library's place on a device. NumPy has none but the CPU, and gives way to PyTorch elsewhere."""
    if library == "numpy" and str(device) == "cpu":
        return on_numpy.BACKEND
    if library == "jax":
        from keysift.backends.jax import backend as on_jax

        return on_jax.backend_on(device)
    try:
        from keysift.backends.torch import eager as on_torch
    except ImportError as error:
        raise RuntimeError(f"device={device!r} needs PyTorch here: install it with `pip install torch`") from error
    return on_torch.backend_on(device)


def as_dtype(value: Any, name: str) -> DType:
    """A `dtype=` argument: a dtype of any library, its name, or `int`, `float` or `bool`."""
    if isinstance(value, DType):
        return value
    label = str(value).removeprefix("torch.")
    if label not in BY_NAME and value is not None:
        with contextlib.suppress(TypeError):
            label = np.dtype(value).name
    if label not in BY_NAME:
        raise TypeError(f"{name} must be one of {', '.join(BY_NAME)}; got {value!r}")
    return BY_NAME[label]
