"""An operation as a JAX function, and what JAX's transformations must know about it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from keysift.backends.base import Array
from keysift.backends.jax import hooks, xla
from keysift.backends.numpy import dtype_of, numpy_dtype
from keysift.core.batching import CallSpec, add_axis
from keysift.core.dtypes import DType
from keysift.core.operation import Operation, Spec


def native_dtype(dtype: DType, name: str) -> np.dtype[Any]:
    native = numpy_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(native) != native:
        raise TypeError(
            f'{name} is {dtype}, which JAX would truncate; call `jax.config.update("jax_enable_x64", True)` '
            "or use a 32-bit dtype"
        )
    return native


@functools.lru_cache(maxsize=1024)
def compiled(operation: Operation, options: Any, scalars: tuple[Any, ...], ordinal: int | None, donate: bool) -> Any:
    """Returns a jitted function from (state, inputs, arrays to wait for) to (state, outputs), planned for a GPU."""

    def call_operation(state: list[Array], inputs: list[Array | None], after: list[Array]) -> tuple[Any, Any]:
        arrays = [*state, *inputs]
        specs = [array if array is None else Spec(array.shape, dtype_of(array.dtype)) for array in arrays]
        call, operands = CallSpec(operation, options, tuple(specs), len(state)), jax.tree.leaves(arrays)
        results = _CALL.bind(*operands, *after, call=call, scalars=scalars, ordinal=ordinal)
        # Under `shard_map`, JAX takes the results to be the same on all devices unless told otherwise.
        axes = tuple({axis for operand in operands for axis in hooks.varying_axes(operand)})
        results = [jax.lax.pcast(result, axes, to="varying") for result in results]
        outputs = iter(results[len(state) :])
        return results[: len(state)], [spec and next(outputs) for spec in call.outputs]

    call_operation.__name__ = f"keysift_{operation.name}"
    return jax.jit(call_operation, donate_argnums=(0,) if donate else ())


def _as_arrays(specs: Iterable[Spec | None]) -> list[Any]:
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [jax.core.ShapedArray(s.shape, native_dtype(s.dtype, "the result"), sharding=whole) for s in specs if s]


def _results(*operands: Array, call: CallSpec, **_: Any) -> list[Any]:
    return _as_arrays((*call.inputs[: call.updated], *call.outputs))


def _call_xla(*operands: Array, call: CallSpec, scalars: tuple[Any, ...], ordinal: int | None) -> list[Array]:
    foreign = xla.Call(*call, scalars, ordinal)
    aliases = {position: position for position in range(call.updated)}
    function = jax.ffi.ffi_call(xla.TARGET, _as_arrays(foreign.results), input_output_aliases=aliases)
    return list(function(*operands, call=np.int64(foreign.name))[: len(_results(call=call))])


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: CallSpec, **constants: Any
) -> tuple[Any, Any]:
    present = [at for at, spec in enumerate(call.inputs) if spec]
    arrays: list[Array] = [None] * len(call.inputs)
    mapped, shapes = [False] * len(arrays), [result.shape for result in _results(call=call)]
    for at, operand, axis in zip(present, operands, axes, strict=False):
        arrays[at], mapped[at] = operand if axis is None else jnp.moveaxis(operand, axis, 0), axis is not None
    if not any(mapped):  # Only arrays to wait for have the axis.
        return _CALL.bind(*operands, call=call, **constants), [None] * len(shapes)
    first = jax.typeof(arrays[mapped.index(True)])
    size, mesh_axes = first.shape[0], first.sharding.spec[0]
    call, arrays = add_axis(call, size, arrays, mapped, jnp.broadcast_to)
    results = _CALL.bind(*[arrays[at] for at in present], *operands[len(present) :], call=call, **constants)
    results = [result.reshape((size, *shape)) for result, shape in zip(results, shapes, strict=True)]
    if mesh_axes:  # With explicit sharding, all arrays of one `vmap` must be split alike along its axis.
        results = jax.sharding.reshard(results, first.sharding.update(spec=jax.P(mesh_axes)))
    return results, [0] * len(shapes)


def _lower(context: Any, *operands: Any, **constants: Any) -> Any:
    if hooks.is_unfit_export(context, xla.TARGET):
        raise ValueError(
            "`jax.export` cannot hold keysift's calls, whose kernels are made for fixed shapes by the process that "
            "traces them; use `jax.jit` there, with JAX's persistent compilation cache"
        )
    return mlir.lower_fun(_call_xla, multiple_results=True)(context, *operands, **constants)


_CALL = Primitive("keysift")
"""Maps a call's inputs that are present, and any arrays to wait for, to its new state and its outputs.

It is planned only as it is lowered, when every `vmap` around it has added its axis.
"""
_CALL.multiple_results = True
_CALL.def_impl(_call_xla)
_CALL.def_abstract_eval(_results)
batching.primitive_batchers[_CALL] = _batch
mlir.register_lowering(_CALL, _lower)
