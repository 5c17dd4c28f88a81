"""Lets a kernel of `(part, parts, ...)` hand itself to the pool.

Called with minus the address of the pool's board for `part`, it has the pool call it for every part. So its arguments
are converted from Python once, and not once a thread.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import compiler, compiler_machinery, lowering, typed_passes

_WORD = ir.IntType(64)


def _one_part(kernel: Any, position: int) -> Any:
    """`status(arguments, part)`: calls the kernel on a record of its machine-level arguments, but for `part`."""
    record = ir.LiteralStructType(kernel.ftype.args)
    function = ir.Function(kernel.module, ir.FunctionType(_WORD, [_WORD, _WORD]), f"{kernel.name}.part")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    saved = builder.load(builder.inttoptr(function.args[0], record.as_pointer()))
    arguments = [builder.extract_value(saved, field) for field in range(len(record))]
    arguments[position] = function.args[1]
    builder.ret(builder.sext(builder.call(kernel, arguments), _WORD))
    return function


class _Lower(lowering.Lower):
    def setup_function(self, description: Any) -> None:
        super().setup_function(description)
        kernel, builder = self.function, self.builder
        kernel.attributes.add("noinline")  # Or its body would be compiled once for each caller.
        part, parts = self.call_conv.get_arguments(kernel)[:2]
        record = ir.LiteralStructType(kernel.ftype.args)
        arguments = builder.alloca(record)
        with builder.if_then(builder.icmp_signed("<", part, _WORD(0)), likely=False):
            saved = record(ir.Undefined)
            for field, argument in enumerate(kernel.args):
                saved = builder.insert_value(saved, argument, field)
            builder.store(saved, arguments)
            board, function = builder.neg(part), _one_part(kernel, kernel.args.index(part))
            work = builder.load(builder.inttoptr(board, ir.FunctionType(_WORD, [_WORD] * 5).as_pointer().as_pointer()))
            job = builder.ptrtoint(function, _WORD), builder.ptrtoint(arguments, _WORD), parts
            builder.ret(builder.trunc(builder.call(work, [board, _WORD(0), *job]), kernel.ftype.return_type))


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "keysift_fan_out"
    lowering_class = _Lower


class Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, label) for step, label in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
