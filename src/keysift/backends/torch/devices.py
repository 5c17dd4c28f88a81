"""Reads PyTorch's devices, and keeps one eager backend for each."""

from __future__ import annotations

from typing import Any

import torch

from keysift.backends.base import Backend
from keysift.backends.torch.eager import TorchBackend, require_supported

_backends: dict[torch.device, Backend] = {}


def as_device(device: Any) -> Any:
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {device!r}') from error
    except TypeError as error:
        raise TypeError(f"device must be a string or a torch.device, got {type(device).__name__}") from error
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"device is {device}, but PyTorch sees no GPU. Install an NVIDIA driver and a CUDA build of PyTorch."
            )
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        elif device.index >= torch.cuda.device_count():
            raise ValueError(f"device is {device}, but there are {torch.cuda.device_count()} GPUs")
    elif device.type == "cpu":
        device = torch.device("cpu")
    return device


def backend_for(device: torch.device, name: str) -> Backend:
    if device in _backends:
        return _backends[device]
    require_supported(device, name)
    if device.type == "cpu":
        return _backends.setdefault(device, TorchBackend(device))
    from keysift.backends.torch.cuda import TorchCudaBackend

    return _backends.setdefault(device, TorchCudaBackend(device))
