"""PyTorch tensors, on any supported device."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from keysift.backends import remedies
from keysift.backends.base import Array, Backend, row_stride, run_on_host
from keysift.backends.numpy import cast_on_host, dtype_of, numpy_dtype, to_host
from keysift.backends.torch import memory, transforms
from keysift.backends.torch.hooks import DUAL_LEVEL, layers_of, untransformed
from keysift.backends.torch.memory import PLAIN_TYPES, is_transforming
from keysift.core import dtypes
from keysift.core.dtypes import DType
from keysift.core.operation import Operation

_NATIVE = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}
_DTYPES = {native: dtype for dtype, native in _NATIVE.items()}
# PyTorch stores these but implements little for them, so they are moved as their signed twins.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _signed(tensor: Array) -> Array:
    twin = _SIGNED.get(tensor.dtype)
    return tensor if twin is None else transforms.view(tensor, twin)


def _like(tensor: Array, original: Array) -> Array:
    return tensor if tensor.dtype == original.dtype else transforms.view(tensor, original.dtype)


class TorchBackend(Backend):
    """Tensors in host memory, and the base of the other PyTorch backends."""

    library = "torch"
    has_own_dtypes = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def is_ready(self, value: Any, may_stride: bool = False) -> bool:
        """Makes the quick test that nearly every tensor passes; `memory.as_plain` looks into the others.

        Without memory, a tensor has no address, or that of its offset from 0. No element is wider than 16 bytes.
        """
        if type(value) not in PLAIN_TYPES or value.device != self.device or value.dtype not in _DTYPES:
            return False
        if is_dynamo_compiling():
            return may_stride or bool(value.is_contiguous())
        try:
            has_memory = value.data_ptr() > 16 * value.storage_offset() or value.numel() == 0
            return has_memory and not (value.is_neg() or value.is_nested) and (may_stride or value.is_contiguous())
        except RuntimeError:
            return False

    def asarray(self, value: Any, name: str, dtype: DType | None = None) -> Array:
        if self.is_ready(value) and (dtype is None or _DTYPES[value.dtype] is dtype):
            return value
        return super().asarray(value, name, dtype)

    def as_rows(self, value: Any, name: str) -> tuple[Array, int]:
        if self.is_ready(value):
            return value, shape[-1] if (shape := value.shape) else 1
        if (strides := self.strides(value)) and (stride := row_stride(value.shape, strides)) is not None:
            return value, stride
        return super().as_rows(value, name)

    def strides(self, value: Any) -> Sequence[int] | None:
        return value.stride() if self.is_ready(value, may_stride=True) and not is_transforming() else None

    def plain(self, array: Array, name: str) -> Array:
        if is_dynamo_compiling() or self.is_ready(array, may_stride=True):
            return array
        return memory.as_plain(array, name)

    def _adopt(self, value: Any, name: str) -> Array:
        if not isinstance(value, Tensor):
            return self._from_numpy(to_host(value, name), name)
        require_supported(value.device, name)
        return self.plain(value, name).to(self.device).resolve_conj().resolve_neg().contiguous()

    def _from_numpy(self, array: NDArray[Any], name: str) -> Array:
        native = getattr(torch, array.dtype.name, None)
        if not isinstance(native, torch.dtype):
            remedy = remedies.for_dtype(array.dtype, "convert it to a numeric dtype first")
            raise TypeError(f"{name} is {array.dtype}, which PyTorch has no dtype for; {remedy}")
        if array.size == 0:
            return torch.empty(array.shape, dtype=native, device=self.device)
        raw = (array if array.flags.writeable else array.copy()).reshape(-1).view(np.uint8)
        return torch.from_numpy(raw).view(native).reshape(array.shape).to(self.device)

    def _from_literal(self, array: NDArray[Any], name: str, dtype: DType | None) -> Array:
        if array.ndim == 0 and (given := dtype_of(array.dtype)).kind != "o":
            return self.full((), array.item(), dtype or given)  # Unlike a copy from the host, this does not wait.
        if dtype is dtypes.FLOAT16:  # PyTorch would round twice, through float32.
            array = cast_on_host(array, dtype)
        return super()._from_literal(array, name, dtype)

    def dtype(self, array: Array) -> DType:
        return _DTYPES.get(array.dtype) or dtypes.opaque(array.dtype, array.dtype.itemsize)

    def native(self, dtype: DType) -> Any:
        return _NATIVE.get(dtype) or getattr(torch, dtype.name)

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        if is_transforming():
            return transforms.run(self, operation, inputs, options, scalars)
        return run_on_host(operation, options, inputs, scalars, self, memory.address_of)

    def update(
        self, operation: Operation, state: list[Array], inputs: Sequence[Array | None] = (), options: Any = (),
        scalars: Sequence[Any] = (),
    ) -> list[Array]:  # fmt: skip
        if is_transforming() and any(map(transforms.is_opaque, inputs)):
            transforms.refuse_write()
        return self.run(operation, (*state, *inputs), options, scalars)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if is_transforming() and not is_dynamo_compiling():  # It may become a state, which outlives the transform.
            with untransformed():
                return self.empty(shape, dtype)
        return torch.empty(shape, dtype=self.native(dtype), device=self.device)

    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        if is_transforming():
            with untransformed():
                return self.full(shape, value, dtype)
        if dtype.kind in "bo":
            return torch.full(shape, value, dtype=self.native(dtype), device=self.device)
        half = 1 << (8 * dtype.size - 1)
        bits = (dtypes.encode(value, dtype) ^ half) - half
        filled = torch.full(shape, bits, dtype=_NATIVE[dtypes.SIGNED[dtype.size]], device=self.device)
        return filled.view(_NATIVE[dtype])

    def copy(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(self.native(dtype))

    def view(self, array: Array, dtype: DType) -> Array:
        size = array.dtype.itemsize
        if array.numel() == 0 and size != dtype.size:  # An empty tensor's strides may be ones that `view` refuses.
            return self.empty((*array.shape[:-1], array.shape[-1] * size // dtype.size), dtype)
        return transforms.view(array, self.native(dtype))

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array.expand(shape).contiguous()

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        with torch.autocast(self.device.type, enabled=False):
            return _like(torch.cat([_signed(array) for array in arrays], axis), arrays[0])

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return _like(torch.where(condition, _signed(chosen), _signed(otherwise)), chosen)

    def select(self, array: Array, index: Array, axis: int = 0) -> Array:
        return _like(_signed(array).index_select(axis, index), array)

    def put_rows(self, table: Array, rows: Array, values: Array, accumulate: bool) -> Array:
        _signed(table).index_put_((rows,), _signed(values), accumulate)
        return table

    def row_max(self, array: Array) -> Array:
        return array.amax(-1, keepdim=True)

    def argsort(self, array: Array) -> Array:
        return torch.argsort(array, stable=True)

    def nonzero(self, flags: Array) -> Array:
        return flags.nonzero().reshape(-1)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if is_transforming():
            with untransformed():
                return self.to_numpy(self.plain(array if self.is_traced(array) else layers_of(array)[-1], "an input"))
        host = array.detach().cpu().resolve_conj().resolve_neg()
        if not host.is_floating_point() or host.dtype in (torch.float16, torch.float32, torch.float64):
            return np.asarray(host.numpy())
        dtype = self.dtype(host)
        return np.asarray(host.view(_NATIVE[dtypes.SIGNED[dtype.size]]).numpy()).view(numpy_dtype(dtype))

    def tracks_gradient(self, array: Array) -> bool:
        if array.requires_grad and torch.is_grad_enabled():
            return True
        if getattr(forward_ad, DUAL_LEVEL, 0) >= 0:
            return bool(array.is_floating_point())
        if not (is_transforming() and array.is_floating_point() and torch.is_grad_enabled()):
            return False
        return is_dynamo_compiling() or any(layer.requires_grad for layer in layers_of(array))  # `vmap` hides the flag.

    def detach(self, array: Array) -> Array:
        return array.detach()

    def link_gradient(self, result: Array, source: Array, index: Array, axis: int) -> Array:
        index = index.reshape(*index.shape, *[1] * (result.ndim - index.ndim)).long()
        taken = source.gather(axis, index.clamp(min=0).expand(result.shape)) if source.shape[axis] else source.sum()
        return torch.where(index >= 0, taken, result)

    def is_traced(self, array: Array) -> bool:
        return is_transforming() and transforms.is_opaque(array)

    def is_deterministic(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        seed = self._seed_tensor(generator)  # Under `vmap`, this follows its `randomness`.
        return seed if is_transforming() else int(seed), 0

    def _seed_tensor(self, generator: Any) -> Array:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator for PyTorch input, got {type(generator)}")
        if generator is not None and generator.device.type != self.device.type:
            raise ValueError(f"generator is on {generator.device}, but the input is on {self.device}")
        return torch.randint(-(2**63), 2**63 - 1, (), generator=generator, device=self.device)


BY_HANDLE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The PyTorch containers, as compiled graphs find them. A handle is random, so it means nothing in another process."""


def new_handle(container: Any) -> Array:
    number = int.from_bytes(os.urandom(8), "little", signed=True)
    BY_HANDLE[number] = container
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def require_supported(device: torch.device, name: str) -> None:
    if device.type != "cpu" and (device.type != "cuda" or torch.version.hip is not None):
        raise ValueError(f"{name} is on {device}, which keysift does not support; use the CPU or an NVIDIA GPU")
