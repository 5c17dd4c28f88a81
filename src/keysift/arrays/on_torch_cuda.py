"""PyTorch tensors on a GPU. A small call's time is all spent here, so this file counts microseconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from keysift.arrays.on_torch import TorchPlace
from keysift.arrays.place import Array
from keysift.runtime.driver import get_gpu
from keysift.runtime.dtypes import to_signed
from keysift.runtime.operation import Operation

_MAX_PREPARED = 4096

# The entry points that Inductor's generated code uses. Their public counterparts cost several times as much.
_bindings: Any = torch._C
_current_device = _bindings._cuda_getDevice
_current_stream = _bindings._cuda_getCurrentRawStream
_allocate = _bindings._dynamo.guards._empty_strided_cuda


class _Prepared(NamedTuple):
    launch: Callable[..., None]
    outputs: list[tuple[Any, ...] | None]
    """The arguments of `_allocate` for each."""
    workspace: tuple[Any, ...] | None


def _allocation(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    strides = tuple(math.prod(max(1, length) for length in shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(shape), strides, dtype


class TorchCudaPlace(TorchPlace):
    on_gpu = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()
        self._index = device.index
        self._gpu = get_gpu(device.index)
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        if _current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(operation, inputs, options, scalars)
        key = [operation, options]
        addresses = []
        for tensor in inputs:
            if tensor is None:
                key.append(None)
                addresses.append(0)
            else:
                key += tensor.dtype, tensor.shape
                addresses.append(tensor.data_ptr())
        launch, allocations, scratch = self._prepared.get(tuple(key)) or self._prepare(key, inputs)
        outputs = []
        for allocation in allocations:
            output = allocation and _allocate(*allocation)
            outputs.append(output)
            addresses.append(output.data_ptr() if allocation else 0)  # type: ignore[union-attr]
        # PyTorch reuses freed memory in stream order, so the workspace may be dropped while kernels are queued.
        workspace = scratch and _allocate(*scratch)
        launch(_current_stream(self._index), workspace.data_ptr() if scratch else 0, *addresses, *scalars)  # type: ignore[union-attr]
        return outputs

    def _prepare(self, key: list[Any], inputs: Sequence[Array | None]) -> _Prepared:
        operation, options = key[:2]
        specs = [None if tensor is None else self.spec(tensor) for tensor in inputs]
        outputs = [
            spec and _allocation(spec.shape, self.native(spec.dtype)) for spec in operation.results(options, *specs)
        ]
        plan = operation.plan(self._gpu, options, *specs)
        workspace = _allocation((plan.workspace,), torch.uint8) if plan.workspace else None
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        prepared = self._prepared[tuple(key)] = _Prepared(plan.launch, outputs, workspace)
        return prepared

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        if generator is None:
            source = torch.cuda.default_generators[self._index]
        elif isinstance(generator, torch.Generator) and generator.device.type == "cuda":
            source = generator
        else:
            source = None
        # A generator's offset cannot be read during capture.
        if source is None or self.is_capturing():
            return self._seed_tensor(generator), 0
        offset = source.get_offset()
        source.set_offset(offset + 4)
        # The constant keeps these draws apart from PyTorch's own, and from those of an explicit equal seed.
        return to_signed(source.initial_seed() ^ 0x9E3779B97F4A7C15), offset

    def follow(self, previous: Any, state: Callable[[], Sequence[Array]]) -> Any:
        if previous is not None and previous[0] == _current_stream(self._index):
            return previous
        # A capture may not wait for work outside it; whoever replays the graph orders it.
        if self.is_capturing():
            return previous
        stream = torch.cuda.current_stream(self._index)
        if previous is not None:
            stream.wait_stream(previous[1])
            for tensor in state():
                tensor.record_stream(stream)
        return stream.cuda_stream, stream
