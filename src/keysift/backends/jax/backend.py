"""JAX arrays and tracers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from keysift.backends import literals, remedies, trees
from keysift.backends.base import Array, Backend
from keysift.backends.jax.calls import compiled, native_dtype
from keysift.backends.numpy import cast_on_host, dtype_of, to_host
from keysift.core import dtypes
from keysift.core.dtypes import DType
from keysift.core.operation import Operation


@jax.tree_util.register_pytree_node_class
class _Seeds:
    """PRNG keys as an array of uint64 seeds, which JAX itself cannot hold without x64."""

    dtype = np.dtype(np.uint64)

    def __init__(self, words: Array) -> None:
        self.words = words

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.words.shape[:-1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def tree_flatten(self) -> tuple[tuple[Array], None]:
        return (self.words,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Array]) -> _Seeds:
        return cls(*children)


def in_shard_map() -> bool:
    """Returns whether the caller's code runs on each device of a mesh, so that JAX alone decides where arrays go."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


@contextlib.contextmanager
def looking_at_once() -> Iterator[None]:
    """Lets one device's array be read now, whatever trace or mesh is current, but not under `shard_map`."""
    with jax.core.eval_context(), contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # JAX changes no mesh under a named axis.
            stack.enter_context(jax.set_mesh(None))
        yield


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _link(result: Array, source: Array, index: Array, axis: int) -> Array:
    return result


@_link.defjvp
def _link_tangent(axis: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    result, source, index = primals
    if source.shape[axis] == 0:
        return result, jnp.zeros_like(result)
    wide = index.reshape(index.shape + (1,) * (result.ndim - index.ndim))
    taken = jnp.take_along_axis(tangents[1], jnp.maximum(wide, 0), axis)
    return _link(result, source, index, axis), jnp.where(wide >= 0, taken, 0)


class JaxBackend(Backend):
    library = "jax"
    compiles_scalars = stages_calls = flushes_subnormals = True

    def __init__(self, device: Any, owns_state: bool, after: Sequence[Array] = ()) -> None:
        """With `owns_state`, an update may destroy the old state; without, it leaves that to `jax.jit`'s donation."""
        self.device = device
        self.on_gpu = device.platform != "cpu"
        self._ordinal = device.local_hardware_id if self.on_gpu else None
        self._owns_state = owns_state
        self._after = [self.detach(array) for array in after]

    def after(self, arrays: Sequence[Array]) -> JaxBackend:
        """Returns this backend, with operations that run only once `arrays` are computed."""
        return JaxBackend(self.device, self._owns_state, arrays) if arrays else self

    @property
    def index_dtype(self) -> DType:  # type: ignore[override]
        return dtypes.INT64 if jax.config.jax_enable_x64 else dtypes.INT32

    def asarray(self, value: Any, name: str, dtype: DType | None = None) -> Array:
        # `jax.jit` turns a Python number into a weakly typed array.
        if dtype is not None and dtype.is_float and getattr(value, "weak_type", False) and value.dtype.kind in "if":
            return self.cast(value, dtype)
        return super().asarray(value, name, dtype)

    def unrounded(self, value: Any, name: str, dtype: DType) -> Any:
        if not (getattr(value, "weak_type", False) and value.dtype.kind == "i") or dtype.holds(self.dtype(value)):
            return value

        def checked(numbers: Any) -> Any:
            literals.require_unrounded(np.asarray(numbers).tolist(), name, dtype)
            return cast_on_host(numbers, dtype)

        if not self.is_traced(value):
            return checked(value)
        result = jax.ShapeDtypeStruct(value.shape, self.native(dtype))
        return jax.pure_callback(checked, result, value, vmap_method="expand_dims")

    def as_seed(self, value: Any, name: str, shape: tuple[int, ...]) -> Array:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            words = jax.random.key_data(value)
            return _Seeds(words if words.shape[-1] == 2 else words[..., :2] + 3 * words[..., -2:])
        if isinstance(value, jax.Array) and value.dtype == np.uint32 and value.shape in ((2,), (*shape, 2)):
            return _Seeds(value)  # An untyped key, even where it could be two rows' seeds.
        if isinstance(value, int):
            return _Seeds(np.array([value % 2**32, (value >> 32) % 2**32], np.uint32))
        return self.asarray(value, name)

    def _adopt(self, value: Any, name: str) -> Array:
        if isinstance(value, jax.core.Tracer):
            return value
        if not isinstance(value, jax.Array):
            host = to_host(value, name)
            if remedy := remedies.for_dtype(host.dtype, ""):
                raise TypeError(f"{name} is {host.dtype}, which JAX has no dtype for; {remedy}")
            native_dtype(dtype_of(host.dtype), name)
            value = host.copy()  # JAX may read the memory after the caller has changed it.
        elif value.devices() == {self.device}:
            return value
        return jnp.asarray(value) if in_shard_map() else jax.device_put(value, self.device)

    def _from_literal(self, array: NDArray[Any], name: str, dtype: DType | None) -> Array:
        if dtype is None:
            dtype = dtype_of(jax.dtypes.canonicalize_dtype(array.dtype))
            if dtype.is_integer:
                array = literals.to_array(array, name, dtype)
        return self._adopt(cast_on_host(array, dtype), name)

    def dtype(self, array: Array) -> DType:
        if not isinstance(array.dtype, np.dtype):
            raise TypeError(f"got an array of {array.dtype}; pass `jax.random.key_data` of it")
        return dtype_of(array.dtype)

    def native(self, dtype: DType) -> Any:
        return native_dtype(dtype, "the dtype")

    def run(
        self, operation: Operation, inputs: Sequence[Array | None], options: Any = (), scalars: Sequence[Any] = ()
    ) -> list[Array]:
        return self.update(operation, [], inputs, options, scalars)

    def update(
        self,
        operation: Operation,
        state: list[Array],
        inputs: Sequence[Array | None] = (),
        options: Any = (),
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
        function = compiled(operation, options, tuple(scalars), self._ordinal, self._owns_state)
        with jax.default_device(self.device):
            state[:], outputs = function(state, [self.detach(array) for array in inputs], self._after)
        return list(outputs)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.full(shape, 0, dtype)

    def full(self, shape: tuple[int, ...], value: int | float, dtype: DType) -> Array:
        with jax.default_device(self.device):
            return jnp.full(shape, np.array(value).astype(self.native(dtype)))

    def copy(self, array: Array) -> Array:
        return jnp.copy(array)

    def cast(self, array: Array, dtype: DType) -> Array:
        converted = array.astype(self.native(dtype))
        given = self.dtype(array)
        if given not in (dtypes.BFLOAT16, dtypes.FLOAT32) or not dtype.is_float or dtype.size <= given.size:
            return converted
        # XLA flushes subnormals to zero as it widens them, so those are made from their bits.
        bits = self.view(self.detach(array), dtypes.UNSIGNED[given.size]).astype(np.uint32) << (32 - 8 * given.size)
        magnitude = bits & np.uint32(2**31 - 1)
        if dtype is dtypes.FLOAT32:
            exact = bits.view(np.float32)
        else:
            exact = jnp.where(bits == magnitude, 2.0**-149, -(2.0**-149)) * magnitude.astype(np.float64)
        return jnp.where((magnitude > 0) & (magnitude < 2**23), exact, converted)

    def view(self, array: Array, dtype: DType) -> Array:
        return array.view(self.native(dtype))

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(array, shape)

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return jnp.concatenate(arrays, axis)

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return self._keeping_bits(functools.partial(jnp.where, condition), chosen, otherwise)

    def select(self, array: Array, index: Array, axis: int = 0) -> Array:
        return self._keeping_bits(lambda source: jnp.take(source, index, axis), array)

    def _keeping_bits(self, move: Any, *arrays: Array) -> Array:
        """XLA moves bfloat16 through float32, which changes NaNs. Bits cannot carry a gradient, though."""
        if any(array.dtype != jnp.bfloat16 or self.tracks_gradient(array) for array in arrays):
            return move(*arrays)
        return move(*[array.view(np.uint16) for array in arrays]).view(jnp.bfloat16)

    def put_rows(self, table: Array, rows: Array, values: Array, accumulate: bool) -> Array:
        return table.at[rows].add(values) if accumulate else table.at[rows].set(values)

    def argsort(self, array: Array) -> Array:
        return jnp.argsort(array, stable=True)

    def nonzero(self, flags: Array) -> Array:
        return jnp.flatnonzero(flags)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def tracks_gradient(self, array: Array) -> bool:
        """A tracer may be differentiated later; if it is not, XLA drops the link."""
        return isinstance(array, jax.core.Tracer) and bool(jnp.issubdtype(array.dtype, jnp.inexact))

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array) if self.tracks_gradient(array) else array

    def link_gradient(self, result: Array, source: Array, index: Array, axis: int) -> Array:
        return _link(result, source, index, axis)

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def draw_seed(self, generator: Any) -> tuple[int | Array, int]:
        raise ValueError("seed is required for JAX input: pass a number or a `jax.random.key`")


def eagerly(container: str, arguments: Sequence[Any]) -> Any:
    """Returns a context in which a mutable container's call runs at once, even under `jit`."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in trees.flatten(tuple(arguments))[0]):
        raise TypeError(f"{container} is mutable and cannot take traced arrays; use keysift.jax.{container}")
    return jax.core.eval_context()


@functools.cache
def _backend(device: Any, owns_state: bool) -> JaxBackend:
    if device.platform != "cpu" and "cuda" not in device.client.platform_version.lower():
        raise ValueError(f"{device} is a device that keysift does not support; use the CPU or an NVIDIA GPU")
    return JaxBackend(device, owns_state)


def backend_of(array: Any, name: str, owns_state: bool = True) -> JaxBackend:
    if isinstance(array, jax.core.Tracer):
        return backend_on(None, owns_state=False)
    devices = array.devices()
    if len(devices) > 1:
        if in_shard_map():
            return backend_on(None, owns_state=False)
        raise ValueError(
            f"{name} is sharded over {len(devices)} devices; put it on one with `jax.device_put`, "
            "or work on its shards under `jax.shard_map`"
        )
    return _backend(next(iter(devices)), owns_state)


def backend_on(device: Any, owns_state: bool = True) -> JaxBackend:
    """Returns the backend of a `jax.Device`, of one named as `"cpu"` or `"cuda:1"`, or of the default one."""
    device = jax.config.jax_default_device if device is None else device
    if not isinstance(device, jax.Device):
        platform, _, index = str(device or "").partition(":")
        try:
            device = jax.local_devices(backend=platform or None)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise ValueError(f"JAX has no device {device!r}; it has {jax.local_devices()}") from error
    return _backend(device, owns_state)
