"""An operation as a JAX function, and what JAX's transformations must know about it."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from keysift.backends.base import Array
from keysift.backends.jax import hooks, xla
from keysift.backends.numpy import dtype_of, numpy_dtype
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
        operands = jax.tree.leaves(arrays)
        # A planner needs real lengths. Only `jax.export` has symbolic ones, and it is refused as it lowers the call.
        symbolic = any(jax.export.is_symbolic_dim(length) for operand in operands for length in operand.shape)
        call = xla.Call(operation, options, specs, len(state), scalars, None if symbolic else ordinal)
        results = jax.ffi.ffi_call(
            xla.TARGET,
            [jax.ShapeDtypeStruct(spec.shape, native_dtype(spec.dtype, "the result")) for spec in call.results],
            vmap_method="sequential",
            input_output_aliases={position: position for position in range(len(state))},
        )(*operands, *after, call=np.int64(call.name))
        # Under `shard_map`, JAX takes a foreign call's results to be the same on all devices unless told otherwise.
        axes = tuple({axis for operand in operands for axis in hooks.varying_axes(operand)})
        results = [jax.lax.pcast(_LOCAL.bind(result), axes, to="varying") for result in results]
        outputs = iter(results[len(state) :])
        return results[: len(state)], [spec and next(outputs) for spec in call.outputs]

    call_operation.__name__ = f"keysift_{operation.name}"
    return jax.jit(call_operation, donate_argnums=(0,) if donate else ())


def _lower_locally(context: Any, result: Any) -> list[Any]:
    if hooks.is_unfit_export(context, xla.TARGET):
        raise ValueError(
            "`jax.export` cannot hold keysift's calls, whose kernels are made for fixed shapes by the process that "
            "traces them; use `jax.jit` there, with JAX's persistent compilation cache"
        )
    return [result]


_LOCAL = Primitive("keysift_local")
"""This primitive is the identity. It marks a result that only this process can compute."""
_LOCAL.def_impl(lambda result: result)
_LOCAL.def_abstract_eval(lambda result: result)
batching.defvectorized(_LOCAL)
mlir.register_lowering(_LOCAL, _lower_locally)
