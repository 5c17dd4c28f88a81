"""CuPy arrays on one GPU. Work goes to CuPy's current stream, and memory comes from its allocator."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import cupy
import numpy as np
from cupy.cuda import alloc, get_current_stream
from cupy.cuda.runtime import getDevice
from numpy.typing import NDArray

from keysift.backends import remedies
from keysift.backends.base import EMPTY_ADDRESS, Array, row_stride
from keysift.backends.gpu import GpuBackend
from keysift.backends.numpy import cast_on_host, dtype_of, numpy_dtype, to_host
from keysift.core import dtypes
from keysift.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, UNSIGNED, DType
from keysift.core.operation import Operation, Spec

Method = TypeVar("Method", bound=Callable[..., Any])

_GOLDEN = 0x9E3779B97F4A7C15

# CuPy compiles with `-ftz=true`, so its own conversions flush subnormal floats to zero.
_EXACT_CASTS = {
    FLOAT64: cupy.ElementwiseKernel("float32 x", "float64 y", 'asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x))', "widen"),
    FLOAT32: cupy.ElementwiseKernel(
        "float64 x", "float32 y", 'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x))', "narrow"
    ),
}


def ordinal_of(device: Any) -> int:
    """Reads a `cupy.cuda.Device`, or a name such as `"cuda:1"`. `"cuda"` is the current device."""
    if isinstance(device, cupy.cuda.Device):
        ordinal = device.id
    elif named := re.fullmatch(r"cuda(?::(\d+))?", str(device)):
        ordinal = int(named[1] or getDevice())
    else:
        raise ValueError(f'device must be a cupy.cuda.Device, "cpu", "cuda" or "cuda:N", got {device!r}')
    if ordinal >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise ValueError(f"device is {device}, but there are {count} GPUs")
    return int(ordinal)


def _on_device(method: Method) -> Method:
    """CuPy allocates and launches on its current device, so this makes the backend's the current one."""

    @functools.wraps(method)
    def switched(self: CupyBackend, *arguments: Any, **keywords: Any) -> Any:
        if getDevice() == self.ordinal:
            return method(self, *arguments, **keywords)
        with cupy.cuda.Device(self.ordinal):
            return method(self, *arguments, **keywords)

    return cast(Method, switched)


def _bits(array: Array) -> Array:
    """Returns floats as integers, which CuPy moves unchanged."""
    return array.view(f"u{array.itemsize}") if dtype_of(array.dtype).is_float else array


class CupyBackend(GpuBackend):
    library = "cupy"

    def __init__(self, ordinal: int) -> None:
        if cupy.cuda.runtime.is_hip:
            raise ValueError("this CuPy is for AMD GPUs, which keysift does not support; use the CPU or an NVIDIA GPU")
        self.device, self.ordinal = cupy.cuda.Device(ordinal), ordinal
        self._open_gpu(ordinal)
        self._last_users: dict[int, Any] = {}
        """Maps the `id` of each state that has left the stream that allocated it to the stream that used it last."""
        self._captured: list[Any] = []
        """A graph's replays go on using its workspaces, which CuPy's pool would hand to others."""

    def _is_here(self, value: Any) -> bool:
        return type(value) is cupy.ndarray and value.data.device_id == self.ordinal

    def asarray(self, value: Any, name: str, dtype: DType | None = None) -> Array:
        if self._is_here(value) and value.flags.c_contiguous and (dtype is None or dtype_of(value.dtype) is dtype):
            return value
        return super().asarray(value, name, dtype)

    def as_rows(self, value: Any, name: str) -> tuple[Array, int]:
        if (strides := self.strides(value)) and (stride := row_stride(value.shape, strides)) is not None:
            return value, stride
        return super().as_rows(value, name)

    def strides(self, value: Any) -> list[int] | None:
        if self._is_here(value) and not value.flags.c_contiguous and not any(s % value.itemsize for s in value.strides):
            return [step // value.itemsize for step in value.strides]
        return None

    def plain(self, array: Array, name: str) -> Array:
        return array if type(array) is cupy.ndarray else array.view(type=cupy.ndarray)

    @_on_device
    def _adopt(self, value: Any, name: str) -> Array:
        if isinstance(value, cupy.ndarray):
            array = self.plain(value, name)
            return array if self._is_here(array) and array.flags.c_contiguous else self.copy(array)
        host = to_host(value, name)
        if dtype_of(host.dtype).kind == "o" and host.dtype.char not in "FD":
            remedy = remedies.for_dtype(host.dtype, "convert it to a numeric dtype first")
            raise TypeError(f"{name} is {host.dtype}, which CuPy has no dtype for; {remedy}")
        return cupy.array(_bits(host), blocking=True).view(host.dtype)

    def _from_literal(self, array: NDArray[Any], name: str, dtype: DType | None) -> Array:
        host = array if dtype is None else cast_on_host(array, dtype)
        if host.ndim == 0 and dtype_of(host.dtype).kind != "o":
            return self._filled((), host)  # Unlike a copy from the host, this does not wait.
        return self._adopt(host, name)

    def dtype(self, array: Array) -> DType:
        return dtype_of(array.dtype)

    def native(self, dtype: DType) -> Any:
        return numpy_dtype(dtype)

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        if getDevice() != self.ordinal:  # This is `_on_device`, without the time of its call.
            with cupy.cuda.Device(self.ordinal):
                return self.run(operation, inputs, options, scalars)
        key, addresses = [operation, options], []
        for array in inputs:
            key.append(array if array is None else (array.dtype, array.shape))
            addresses.append(0 if array is None else array.data.ptr or EMPTY_ADDRESS)
        stream = get_current_stream(self.ordinal)
        launch, specs, scratch, needs_all = self._prepared.get(tuple(key)) or self._prepare(key, inputs, None)
        if needs_all and stream.ptr and (limit := self._streams.limit_of(stream.ptr)):
            key.append(limit)
            launch, specs, scratch, _ = self._prepared.get(tuple(key)) or self._prepare(key, inputs, limit)
        outputs = [spec and cupy.ndarray(*spec) for spec in specs]
        addresses += [0 if output is None else output.data.ptr or EMPTY_ADDRESS for output in outputs]
        # CuPy reuses freed memory in stream order, so the workspace may be dropped while kernels are queued.
        workspace = scratch and alloc(scratch[0][0])
        if scratch and stream.ptr and stream.is_capturing():
            self._captured.append(workspace)
        launch(stream.ptr, workspace.ptr if scratch else 0, *addresses, *scalars)
        return outputs

    def _allocation(self, spec: Spec) -> tuple[Any, ...]:
        return spec.shape, self.native(spec.dtype)

    @_on_device
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return cupy.ndarray(shape, self.native(dtype))

    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        return self._filled(shape, cast_on_host(value, dtype))

    @_on_device
    def _filled(self, shape: tuple[int, ...], number: NDArray[Any]) -> Array:
        array = cupy.ndarray(shape, number.dtype)
        _bits(array).fill(_bits(number)[()])
        return array

    @_on_device
    def copy(self, array: Array) -> Array:
        return _bits(array).copy().view(array.dtype)

    @_on_device
    def cast(self, array: Array, dtype: DType) -> Array:
        given = self.dtype(array)
        if given is BFLOAT16 and dtype is not BFLOAT16:
            array, given = (_bits(array).astype(np.uint32) << np.uint32(16)).view(np.float32), FLOAT32
        if given is not dtype and given in _EXACT_CASTS and dtype in _EXACT_CASTS:
            return _EXACT_CASTS[dtype](array)
        return array if given is dtype else array.astype(self.native(dtype), order="C")

    def view(self, array: Array, dtype: DType) -> Array:
        if array.size == 0 and array.itemsize != dtype.size:
            return self.empty((*array.shape[:-1], array.shape[-1] * array.itemsize // dtype.size), dtype)
        return array.view(self.native(dtype))

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return self._adopt(cupy.broadcast_to(array, shape), "an array")

    @_on_device
    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return cupy.concatenate([_bits(array) for array in arrays], axis).view(arrays[0].dtype)

    @_on_device
    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return cupy.where(condition, _bits(chosen), _bits(otherwise)).view(chosen.dtype)

    @_on_device
    def select(self, array: Array, index: Array, axis: int = 0) -> Array:
        return _bits(array).take(index, axis).view(array.dtype)

    @_on_device
    def put_rows(self, table: Array, rows: Array, values: Array, accumulate: bool) -> Array:
        if not values.size:
            return table
        if not accumulate:
            _bits(table)[rows] = _bits(values)
        elif table.dtype.kind == "c":
            cupy.add.at(table.real, rows, values.real)
            cupy.add.at(table.imag, rows, values.imag)
        else:  # CuPy adds few dtypes atomically, so each row's values are first added up in one that it does.
            wide = self.dtype(table) if table.dtype == np.float64 else FLOAT32
            wide = wide if self.dtype(table).is_float else UNSIGNED[8]
            distinct, inverse = cupy.unique(rows, return_inverse=True)
            sums = self.cast(self.select(table, distinct), wide)
            cupy.add.at(sums, inverse, self.cast(values, wide))
            _bits(table)[distinct] = _bits(self.cast(sums, self.dtype(table)))
        return table

    @_on_device
    def argsort(self, array: Array) -> Array:
        return cupy.argsort(array, kind="stable")

    @_on_device
    def nonzero(self, flags: Array) -> Array:
        return cupy.flatnonzero(flags)

    @_on_device
    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(_bits(array).get().view(array.dtype))

    def is_capturing(self) -> bool:
        stream = get_current_stream(self.ordinal)
        return bool(stream.ptr and stream.is_capturing())

    @_on_device
    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        source = cupy.random.get_random_state() if generator is None else generator
        if isinstance(source, cupy.random.Generator):
            return source.random(1).view(np.int64).reshape(()), 0
        if not isinstance(source, cupy.random.RandomState):
            raise TypeError(f"generator must be a cupy.random.Generator for CuPy input, got {type(generator)}")
        if self.is_capturing():
            raise RuntimeError(
                "CuPy's RandomState, which is also its default, cannot draw in a graph; "
                "pass generator=cupy.random.default_rng(), or a seed or offset array that you advance"
            )
        # From 14.2, the counter that seeds CuPy's own kernels can be advanced on the host, which saves two launches.
        if hasattr(source, "_get_seed"):
            return dtypes.to_signed(source._get_seed(_GOLDEN) ^ _GOLDEN), 0
        return source.random_sample(1).view(np.int64).reshape(()), 0

    def wait_stream(self, previous: Any, state: Callable[[], Sequence[Array]]) -> Any:
        stream = get_current_stream(self.ordinal)
        if previous is not None and previous[0] == stream.ptr:
            return previous
        return self._change_stream(previous, stream, state)

    def _raw_stream(self, stream: Any) -> int:
        return int(stream.ptr)

    @_on_device
    def _wait(self, stream: Any, earlier: Any, arrays: Sequence[Array]) -> None:
        stream.wait_event(earlier.record())
        for array in arrays:
            if id(array) not in self._last_users:
                weakref.finalize(array, self._give_back, id(array), earlier).atexit = False
            self._last_users[id(array)] = stream

    def _give_back(self, array: int, owner: Any) -> None:
        """CuPy's pool lets the stream that allocated an array reuse it at once, so that one waits for the last user."""
        user = self._last_users.pop(array)
        if self._streams.capture_of(user.ptr) is None and self._streams.capture_of(owner.ptr) is None:
            self._wait(owner, user, ())
