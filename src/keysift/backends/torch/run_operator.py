"""The operator `keysift::run`, through which tracers and `torch.func.vmap` see every operation."""

from __future__ import annotations

from typing import Any

import torch

from keysift.backends.base import Array
from keysift.backends.torch import calls
from keysift.backends.torch.devices import backend_for
from keysift.backends.torch.eager import TorchBackend
from keysift.backends.torch.transforms import call_operator
from keysift.core.batching import BatchOptions, CallSpec, add_axis, batched, elements
from keysift.core.operation import Operation

_LIBRARY = torch.library.Library("keysift", "FRAGMENT")
_LIBRARY.define(f"run({calls.SCHEMA}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.define("view_copy(Tensor tensor, ScalarType dtype) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))


def _unpack(form: str, tensors: list[Array], *numbers: Any) -> tuple[Any, CallSpec, Any, Any]:
    """Returns the backend, the call, its inputs and its scalars."""
    name, options, inputs, scalars = calls.unpack(form, tensors, *numbers)
    operation = batched(Operation.named[options.operation]) if isinstance(options, BatchOptions) else None
    backend = TorchBackend(tensors[0].device)
    specs = tuple(None if tensor is None else backend.spec(tensor) for tensor in inputs)
    return backend, CallSpec(operation or Operation.named[name], options, specs), inputs, scalars


def _run(form: str, tensors: list[Array], integers: list[int], floats: list[float]) -> list[Array]:
    backend = backend_for(tensors[0].device, "input")
    _, call, inputs, scalars = _unpack(form, [backend.asarray(each, "an input") for each in tensors], integers, floats)
    return [output for output in backend.run(call.operation, inputs, call.options, scalars) if output is not None]


def _run_fake(form: str, tensors: list[Array], integers: list[int], floats: list[float]) -> list[Array]:
    backend, call, *_ = _unpack(form, tensors, integers, floats)
    return [backend.empty(*spec) for spec in call.outputs if spec is not None]


def _run_batch(info: Any, axes: Any, form: str, tensors: list[Array], *numbers: Any) -> tuple[Any, Any]:
    pairs = zip(tensors, axes[1], strict=True)
    tensors = [tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]
    backend, call, inputs, scalars = _unpack(form, tensors, *numbers)
    present = iter(axes[1])
    mapped = [tensor is not None and next(present) is not None for tensor in inputs]
    call = call._replace(inputs=elements(call.inputs, mapped))
    whole, arrays = add_axis(call, info.batch_size, inputs, mapped, torch.broadcast_to)
    results = call_operator(backend, whole.operation, arrays, whole.options, scalars)
    outputs = [
        out.reshape((info.batch_size, *spec.shape)) for out, spec in zip(results, call.outputs, strict=True) if spec
    ]
    return outputs, [0] * len(outputs)


def _view_copy(tensor: Array, dtype: Any) -> Array:
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _view_batch(info: Any, axes: Any, tensor: Array, dtype: Any) -> tuple[Array, int]:
    return torch.ops.keysift.view_copy(tensor.movedim(axes[0], 0), dtype), 0


_LIBRARY.impl("view_copy", _view_copy, "CompositeExplicitAutograd")
torch.library.register_fake("keysift::view_copy", _view_copy, lib=_LIBRARY)
torch.library.register_vmap("keysift::view_copy", _view_batch, lib=_LIBRARY)
_LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("keysift::run", _run_fake, lib=_LIBRARY)
torch.library.register_vmap("keysift::run", _run_batch, lib=_LIBRARY)
