"""Tensors under the transforms of `torch.func`, which wrap them in one layer for each transform."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from keysift.backends.base import Array, Backend
from keysift.backends.torch import calls, hooks
from keysift.backends.torch.memory import is_transforming
from keysift.core.operation import Operation


def without_gradients(tensor: Array) -> Array | None:
    """Returns the plain tensor inside any layers of `grad` and `jvp`; `None` if `vmap` or `functionalize` has one."""
    *layers, plain = hooks.layers_of(tensor)
    return plain if all(map(hooks.is_gradient_layer, layers)) else None


def is_opaque(tensor: Array | None) -> bool:
    return tensor is not None and without_gradients(tensor) is None


def _register_operators() -> None:
    importlib.import_module("keysift.backends.torch.run_operator")  # It runs on the backends that import this file.


def view(tensor: Array, dtype: Any) -> Array:
    """Returns the same bits as another dtype. PyTorch 2.11 has no batching rule for that."""
    if not is_transforming():
        return tensor.view(dtype)
    if not torch.compiler.is_dynamo_compiling():
        if not is_opaque(tensor):
            return tensor.view(dtype)
        _register_operators()
    return torch.ops.keysift.view_copy(tensor.detach(), dtype)


def run(
    backend: Backend, operation: Operation, inputs: Sequence[Array | None], options: Any, scalars: Sequence[Any]
) -> list[Array]:
    """Does `Backend.run` under a transform. No gradient passes through an operation, so those layers are dropped."""
    if any(map(is_opaque, inputs)):
        _register_operators()
        return call_operator(backend, operation, inputs, options, scalars)
    with hooks.untransformed():
        plain = [tensor if tensor is None else backend.asarray(without_gradients(tensor), "input") for tensor in inputs]
        return backend.run(operation, plain, options, scalars)


def call_operator(
    backend: Backend, operation: Operation, inputs: Sequence[Array | None], options: Any, scalars: Sequence[Any]
) -> list[Array]:
    """Does `Backend.run` through PyTorch's dispatcher, where tracers and transforms can see it."""
    specs = operation.results(options, *[None if tensor is None else backend.spec(tensor) for tensor in inputs])
    outputs = list(torch.ops.keysift.run(*calls.pack((operation.name, options, tuple(inputs), scalars))))
    return [None if spec is None else outputs.pop(0) for spec in specs]


def refuse_write() -> None:
    raise TypeError(
        "a container cannot be written to with tensors of `torch.func.vmap` or `functionalize`; write outside the "
        "transformed function, where a call takes whole batches"
    )
