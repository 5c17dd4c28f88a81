"""PyTorch tensors on a GPU. A small call's time is all spent here, so this file counts microseconds."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from keysift.backends.base import EMPTY_ADDRESS, Array
from keysift.backends.gpu import GpuBackend
from keysift.backends.torch import transforms
from keysift.backends.torch.eager import TorchBackend
from keysift.backends.torch.hooks import cuda_entry_points
from keysift.backends.torch.memory import address_of, is_transforming
from keysift.core.operation import Operation, Spec

_current_device, _current_stream, _is_capturing, _allocate = cuda_entry_points()
_drawing = threading.RLock()


@functools.lru_cache(maxsize=64)
def _advances(generator: Any) -> Iterator[tuple[None, int]]:
    """Each step adds 4 to the generator's offset, and gives the old one.

    PyTorch has no atomic step. This one runs no bytecode, so no thread gets the GIL between the read and the write,
    which would take back what that thread had drawn.
    """
    to_advance, to_give = itertools.tee(iter(generator.get_offset, None))
    return zip(map(generator.set_offset, map((4).__add__, to_advance)), to_give, strict=False)


class TorchCudaBackend(GpuBackend, TorchBackend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()
        self._index, self._is_only_gpu = device.index, torch.cuda.device_count() == 1
        self._default_generator = torch.cuda.default_generators[device.index]
        self._default_advances = _advances(self._default_generator)
        self._open_gpu(device.index)

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        if is_transforming():
            return transforms.run(self, operation, inputs, options, scalars)
        if not self._is_only_gpu and _current_device() != self._index:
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
                try:
                    addresses.append(tensor.data_ptr() or address_of(tensor))
                except RuntimeError:
                    addresses.append(address_of(tensor))
        stream = _current_stream(self._index)
        launch, allocations, scratch, needs_all = self._prepared.get(tuple(key)) or self._prepare(key, inputs, None)
        if needs_all and (limit := self._streams.limit_of(stream)):
            key.append(limit)
            launch, allocations, scratch, _ = self._prepared.get(tuple(key)) or self._prepare(key, inputs, limit)
        outputs = []
        for allocation in allocations:
            output = allocation and _allocate(*allocation)
            outputs.append(output)
            addresses.append(output.data_ptr() or EMPTY_ADDRESS if allocation else 0)
        # PyTorch reuses freed memory in stream order, so the workspace may be dropped while kernels are queued.
        workspace = scratch and _allocate(*scratch)
        launch(stream, workspace.data_ptr() if scratch else 0, *addresses, *scalars)
        return outputs

    def _allocation(self, spec: Spec) -> tuple[Any, ...]:
        shape = tuple(spec.shape)
        strides = tuple(math.prod(max(1, length) for length in shape[axis + 1 :]) for axis in range(len(shape)))
        return shape, strides, self.native(spec.dtype)

    def is_capturing(self) -> bool:
        return bool(_is_capturing())

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        if generator is None:
            source = self._default_generator
        elif isinstance(generator, torch.Generator) and generator.device.type == "cuda":
            source = generator
        else:
            source = None
        # A generator's offset cannot be read during capture, and `vmap` has its own rules for randomness.
        if source is None or _is_capturing() or is_transforming():
            return self._seed_tensor(generator), 0
        with _drawing:
            offset = next(self._default_advances if generator is None else _advances(source))[1]
        # The constant keeps these draws apart from PyTorch's own, and from those of an explicit equal seed.
        return source.initial_seed() ^ 0x9E3779B97F4A7C15, offset

    def wait_stream(self, previous: Any, state: Callable[[], Sequence[Array]]) -> Any:
        if previous is not None and previous[0] == _current_stream(self._index):
            return previous
        return self._change_stream(previous, torch.cuda.current_stream(self._index), state)

    def _raw_stream(self, stream: Any) -> int:
        return int(stream.cuda_stream)

    def _wait(self, stream: Any, earlier: Any, arrays: Sequence[Array]) -> None:
        stream.wait_stream(earlier)
        for tensor in arrays:
            tensor.record_stream(stream)
