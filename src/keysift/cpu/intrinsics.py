"""Machine instructions that Numba does not offer, for CPU kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, types, uint64, void
from numba.core import cgutils
from numba.extending import intrinsic

_WORD, _BYTES = ir.IntType(64), cgutils.voidptr_t


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *arguments)`, which gets a contiguous array as a pointer to its data.

    `signature` is Numba's, or a function that makes it from the arguments' types.
    """

    def generate(emit: Callable[..., Any], context: Any, builder: Any, resolved: Any, arguments: Any) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(resolved.args, arguments, strict=True)
        ]
        result = emit(builder, *values)
        return context.get_dummy_value() if result is None else result

    def define(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def resolve(typing: Any, *kinds: Any) -> Any:
            return signature(*kinds) if callable(signature) else signature, functools.partial(generate, emit)

        return intrinsic(resolve)

    return define


def _prefetch(builder: Any, pointer: Any) -> None:
    word = ir.IntType(32)
    shape = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, _BYTES), word(0), word(3), word(1)])


@instruction(lambda array, index: void(array, int64))
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Starts loading `array[index]` into the cache. Any index is harmless."""
    _prefetch(builder, builder.gep(array, [index]))


@instruction(void(int64))
def prefetch_at(builder: Any, address: Any) -> None:
    _prefetch(builder, builder.inttoptr(address, _BYTES))


@instruction(void(int64, int64, int64))
def copy_bytes(builder: Any, target: Any, source: Any, length: Any) -> None:
    cgutils.raw_memcpy(builder, builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES), length, 1)


@instruction(void(int64, int64))
def zero_bytes(builder: Any, target: Any, length: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, _BYTES), length, 0)


@instruction(lambda array, *_: array.dtype(array, int64, array.dtype, array.dtype))
def compare_and_swap(builder: Any, array: Any, index: Any, expected: Any, desired: Any) -> Any:
    """Atomically sets `array[index]` to `desired` if it is `expected`, and returns what it was."""
    pointer = builder.gep(array, [index])
    return builder.extract_value(builder.cmpxchg(pointer, expected, desired, "seq_cst", "seq_cst"), 0)


@instruction(lambda array, *_: array.dtype(array, int64, array.dtype))
def fetch_and_add(builder: Any, array: Any, index: Any, addend: Any) -> Any:
    """Atomically adds to `array[index]`, and returns what it was."""
    return builder.atomic_rmw("add", builder.gep(array, [index]), addend, "seq_cst")


@instruction(lambda array, index: array.dtype(array, int64))
def load_atomic(builder: Any, array: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(array, [index]), "seq_cst", array.type.pointee.width // 8)


@instruction(lambda address, words: int64(int64, types.UniTuple(int64, len(words)) if words else words))
def call(builder: Any, address: Any, words: Any) -> Any:
    """Calls the C function at an address on a tuple of words. Of a narrower result, only the low bits mean anything."""
    given = cgutils.unpack_tuple(builder, words)
    return builder.call(builder.inttoptr(address, ir.FunctionType(_WORD, [_WORD] * len(given)).as_pointer()), given)


@instruction(types.CPointer(int64)(int64))
def words_at(builder: Any, address: Any) -> Any:
    """Returns a pointer to int64."""
    return builder.inttoptr(address, _WORD.as_pointer())


@instruction(lambda a, *_: a(a, a, a))
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns `a * b + c` with one rounding, in the type of `a`."""
    return builder.fma(a, b, c)


@instruction(uint64(uint64, uint64))
def multiply_high(builder: Any, a: Any, b: Any) -> Any:
    """Returns the upper 64 bits of an unsigned 64-bit product."""
    wide = ir.IntType(128)
    return builder.trunc(builder.lshr(builder.mul(builder.zext(a, wide), builder.zext(b, wide)), wide(64)), _WORD)


@instruction(int64(uint64))
def leading_zeros(builder: Any, value: Any) -> Any:
    """Counts the leading zero bits of a 64-bit word. Zero has 64."""
    return builder.ctlz(value, cgutils.false_bit)


@instruction(int64(uint64))
def trailing_zeros(builder: Any, value: Any) -> Any:
    """Counts the trailing zero bits of a 64-bit word. Zero has 64."""
    return builder.cttz(value, cgutils.false_bit)


@intrinsic
def bit_cast(typing: Any, value: Any, target: Any) -> Any:
    """Returns the bits of `value` as another type of the same width: `bit_cast(x, np.uint32)`."""
    if value.bitwidth != target.dtype.bitwidth:
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return target.dtype(value, target), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, count: Any) -> Any:
    """Returns the address of a constant number of words, which last as long as the calling function."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _WORD, count.literal_value), _WORD)

    return int64(count), generate


@intrinsic(prefer_literal=True)
def address_of_symbol(typing: Any, name: Any) -> Any:
    """Returns a C symbol's address, which is found as the code is loaded, so that the code can be cached."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(ir.GlobalVariable(builder.module, _WORD, name.literal_value), _WORD)

    return int64(name), generate
