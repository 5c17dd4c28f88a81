"""PyTorch tensors under a tracer, where every operation becomes a call of one registered operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keysift.backends import literals
from keysift.backends.base import Array
from keysift.backends.torch import run_operator  # noqa: F401 (It registers the operator.)
from keysift.backends.torch.devices import backend_for
from keysift.backends.torch.eager import TorchBackend, require_supported
from keysift.backends.torch.hooks import breaks_graph, is_recording
from keysift.backends.torch.transforms import call_operator
from keysift.core import dtypes
from keysift.core.dtypes import DType
from keysift.core.operation import Operation
from keysift.errors import refuse_torchscript


def require_traceable(what: str) -> None:
    """Raises under a tracer other than Dynamo, which can break its graph around such a call."""
    if is_recording():
        if torch.jit.is_tracing():
            refuse_torchscript()
        raise RuntimeError(f"{what} cannot be exported or traced; do that outside the traced function")


class TracedTorchBackend(TorchBackend):
    """Dynamo traces these methods, so they keep to what it can follow."""

    def __init__(self, device: torch.device, name: str) -> None:
        if torch.jit.is_tracing():
            refuse_torchscript()
        require_supported(device, name)
        self.device = device
        self.on_gpu = device.type == "cuda"

    def is_ready(self, value: Any, may_stride: bool = False) -> bool:
        return False

    def asarray(self, value: Any, name: str, dtype: DType | None = None) -> Array:
        value = list(value) if isinstance(value, range) else value
        if isinstance(value, (int, float, list, tuple)):
            return self._from_numbers(value, name, dtype)
        tensor = torch.as_tensor(value).to(self.device).contiguous()
        # Dynamo makes a 0-d array of a NumPy scalar, which may round.
        if isinstance(value, np.ndarray) and value.ndim == 0 and dtype is not None and dtype.is_float:
            return self.cast(tensor, dtype)
        return self._convert(tensor, name, dtype)

    def plain(self, array: Array, name: str) -> Array:
        return array

    def as_rows(self, value: Any, name: str) -> tuple[Array, int]:
        tensor = self.asarray(value, name)
        return tensor, tensor.shape[-1] if tensor.ndim else 1

    def strides(self, value: Any) -> None:
        return None

    def _from_numbers(self, value: Any, name: str, dtype: DType | None) -> Array:
        numbers = _flat(value)
        if dtype is None:
            whole = numbers and not any(isinstance(number, float) for number in numbers)
            flags = whole and all(isinstance(number, bool) for number in numbers)
            dtype = dtypes.BOOL if flags else dtypes.INT64 if whole else dtypes.FLOAT64
        for number in () if dtype.is_float else numbers:
            literals.require_fit(number, dtype, name)
        return torch.tensor(value, dtype=self.native(dtype), device=self.device)

    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        return torch.full(shape, value, dtype=self.native(dtype), device=self.device)

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        return call_operator(self, operation, inputs, options, scalars)

    @breaks_graph
    def update(
        self,
        operation: Operation,
        state: list[Array],
        inputs: Sequence[Array | None] = (),
        options: Any = (),
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
        """Only calls that wait anyway get here, so this may break the graph."""
        require_traceable("a call that waits for the GPU")
        return backend_for(self.device, "input").update(operation, state, inputs, options, scalars)

    def is_traced(self, array: Array) -> bool:
        return True

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        if generator is not None:
            return self._seed_tensor(generator), 0
        # Inductor's own `randint` is only right for ranges up to 2^32 or so.
        halves = torch.randint(2**31, (2,), device=self.device)
        return halves[0] << 32 | halves[1], 0


def _flat(value: Any) -> list[Any]:
    return [number for item in value for number in _flat(item)] if isinstance(value, (list, tuple)) else [value]
