"""Machine instructions that Numba does not offer, for CPU kernels."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Returns the address of `array[index]`, from arguments that begin with a contiguous array or pointer, and an
    index.
    """
    kind, data = signature.args[0], arguments[0]
    if isinstance(kind, types.Array):
        data = context.make_array(kind)(context, builder, data).data
    return builder.gep(data, [context.cast(builder, arguments[1], signature.args[1], types.intp)])


def _prefetch(builder: Any, pointer: Any) -> None:
    word = ir.IntType(32)
    shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), word(0), word(3), word(1)])


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Starts loading `array[index]` into the cache. Any index is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _prefetch(builder, _element_pointer(context, builder, signature, arguments))

    return types.void(array, index), generate


@intrinsic
def prefetch_at(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.void(types.int64), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def zero_bytes(typing: Any, target: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def compare_and_swap(typing: Any, array: Any, index: Any, expected: Any, desired: Any) -> Any:
    """Atomically sets `array[index]` to `desired` if it is `expected`, and returns what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element_pointer(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(pointer, arguments[2], arguments[3], "seq_cst", "seq_cst"), 0)

    return array.dtype(array, index, array.dtype, array.dtype), generate


@intrinsic
def fetch_and_add(typing: Any, array: Any, index: Any, addend: Any) -> Any:
    """Atomically adds to `array[index]`, and returns what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element_pointer(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, arguments[2], "seq_cst")

    return array.dtype(array, index, array.dtype), generate


@intrinsic
def load_atomic(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element_pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "seq_cst", array.dtype.bitwidth // 8)

    return array.dtype(array, index), generate


@intrinsic
def call(typing: Any, address: Any, words: Any) -> Any:
    """Calls the C function at an address on a tuple of words. Of a narrower result, only the low bits mean anything."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, given = ir.IntType(64), zip(cgutils.unpack_tuple(builder, arguments[1]), words, strict=True)
        function = builder.inttoptr(arguments[0], ir.FunctionType(word, [word] * len(words)).as_pointer())
        return builder.call(function, [context.cast(builder, value, kind, types.int64) for value, kind in given])

    return types.int64(types.int64, words), generate


@intrinsic
def words_at(typing: Any, address: Any) -> Any:
    """Returns a pointer to int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, count: Any) -> Any:
    """Returns the address of a constant number of words, which last as long as the calling function."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.IntType(64), count.literal_value), ir.IntType(64))

    return types.int64(count), generate


@intrinsic(prefer_literal=True)
def address_of_symbol(typing: Any, name: Any) -> Any:
    """Returns a C symbol's address, which is found as the code is loaded, so that the code can be cached."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(ir.GlobalVariable(builder.module, ir.IntType(64), name.literal_value), ir.IntType(64))

    return types.int64(name), generate


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns `a * b + c` with one rounding, in the type of `a`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return a(a, a, a), generate


@intrinsic
def bit_cast(typing: Any, value: Any, target: Any) -> Any:
    """Returns the bits of `value` as another type of the same width: `bit_cast(x, np.uint32)`."""
    if value.bitwidth != target.dtype.bitwidth:
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return target.dtype(value, target), generate


@intrinsic
def multiply_high(typing: Any, a: Any, b: Any) -> Any:
    """Returns the upper 64 bits of an unsigned 64-bit product."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(arguments[0], wide), builder.zext(arguments[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


@intrinsic
def leading_zeros(typing: Any, value: Any) -> Any:
    """Counts the leading zero bits of a 64-bit word. Zero has 64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), generate


@intrinsic
def trailing_zeros(typing: Any, value: Any) -> Any:
    """Counts the trailing zero bits of a 64-bit word. Zero has 64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), generate
