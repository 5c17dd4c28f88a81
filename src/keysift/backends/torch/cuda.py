"""PyTorch tensors on a GPU. A small call's time is all spent here, so this file counts microseconds."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from keysift.backends.base import EMPTY_ADDRESS, Array
from keysift.backends.torch.eager import TorchBackend
from keysift.backends.torch.memory import address_of
from keysift.core.dtypes import to_signed
from keysift.core.operation import Operation
from keysift.cuda.driver import get_gpu
from keysift.cuda.plan import Launch, Plan
from keysift.cuda.recording import replayer
from keysift.cuda.streams import Partition, Streams

_MAX_PREPARED = 4096

# The entry points that Inductor's generated code uses. Their public counterparts cost several times as much.
_bindings: Any = torch._C
_current_device = _bindings._cuda_getDevice
_current_stream = _bindings._cuda_getCurrentRawStream
_is_capturing = _bindings._cuda_isCurrentStreamCapturing
_allocate = _bindings._dynamo.guards._empty_strided_cuda


class _Prepared(NamedTuple):
    launch: Callable[..., None]
    outputs: list[tuple[Any, ...] | None]
    """The arguments of `_allocate` for each."""
    workspace: tuple[Any, ...] | None
    needs_all: bool
    """Whether a stream that has only part of the GPU needs a plan of its own."""


class _Turn(NamedTuple):
    """Says which streams used a container last."""

    settled: int | None
    """The raw stream on which the next call has nothing to wait for."""
    eager: Any
    """The stream of the last call outside a capture."""
    latest: Any


_drawing = threading.RLock()


@functools.lru_cache(maxsize=64)
def _advances(generator: Any) -> Iterator[tuple[None, int]]:
    """Each step adds 4 to the generator's offset, and gives the new one.

    PyTorch has no atomic step. This one runs no bytecode, so no thread gets the GIL between the read and the write,
    which would take back what that thread had drawn.
    """
    offsets = iter(generator.get_offset, None)
    return zip(map(generator.set_offset, map((4).__add__, offsets)), offsets, strict=False)


def _allocation(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    strides = tuple(math.prod(max(1, length) for length in shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(shape), strides, dtype


class TorchCudaBackend(TorchBackend):
    on_gpu = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()
        self._index = device.index
        self._gpu = get_gpu(device.index)
        self._streams = Streams(self._gpu)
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
            addresses.append(output.data_ptr() or EMPTY_ADDRESS if allocation else 0)  # type: ignore[union-attr]
        # PyTorch reuses freed memory in stream order, so the workspace may be dropped while kernels are queued.
        workspace = scratch and _allocate(*scratch)
        launch(stream, workspace.data_ptr() if scratch else 0, *addresses, *scalars)  # type: ignore[union-attr]
        return outputs

    def _prepare(self, key: list[Any], inputs: Sequence[Array | None], limit: int | None) -> _Prepared:
        operation, options = key[:2]
        specs = [None if tensor is None else self.spec(tensor) for tensor in inputs]
        plan = Plan(self._gpu if limit is None else Partition(self._gpu, limit), operation, options, *specs)
        outputs = [spec and _allocation(spec.shape, self.native(spec.dtype)) for spec in plan.outputs]
        workspace = _allocation((plan.workspace,), torch.uint8) if plan.workspace else None
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        needs_all = any(isinstance(step, Launch) and (step.cooperative or step.cluster > 1) for step in plan.steps)
        prepared = self._prepared[tuple(key)] = _Prepared(replayer(plan, self._gpu), outputs, workspace, needs_all)
        return prepared

    def is_capturing(self) -> bool:
        return bool(_is_capturing())

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        if generator is None:
            source = torch.cuda.default_generators[self._index]
        elif isinstance(generator, torch.Generator) and generator.device.type == "cuda":
            source = generator
        else:
            source = None
        # A generator's offset cannot be read during capture.
        if source is None or _is_capturing():
            return self._seed_tensor(generator), 0
        with _drawing:
            offset = next(_advances(source))[1] - 4
        # The constant keeps these draws apart from PyTorch's own, and from those of an explicit equal seed.
        return to_signed(source.initial_seed() ^ 0x9E3779B97F4A7C15), offset

    def wait_stream(self, previous: Any, state: Callable[[], Sequence[Array]]) -> Any:
        if previous is not None and previous[0] == _current_stream(self._index):
            return previous
        _, eager, latest = previous or (None, None, None)
        stream = torch.cuda.current_stream(self._index)
        if _is_capturing():
            # A capture may wait only for its own streams. Whoever replays the graph orders it after other work.
            if latest is not None and latest.cuda_stream != stream.cuda_stream:
                capture = self._streams.capture_of(latest.cuda_stream)
                if capture is not None and capture == self._streams.capture_of(stream.cuda_stream):
                    stream.wait_stream(latest)
            return _Turn(None, eager, stream)
        if eager is not None and eager.cuda_stream != stream.cuda_stream:
            stream.wait_stream(eager)
            for tensor in state():
                tensor.record_stream(stream)
        return _Turn(stream.cuda_stream, stream, stream)
