"""Every use of Numba's private names. Importing this does not import Numba.

If a release changes the locks or the cache, or drops a method that makes helpers quicker to compile, keysift goes on
without it. If it changes the lowering or where a library keeps its module, keysift says which version to install.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from keysift.errors import unsupported_release

_CHANGED = AttributeError, ImportError, TypeError


@contextlib.contextmanager
def _needed() -> Iterator[None]:
    try:
        yield
    except _CHANGED as error:
        raise unsupported_release("numba", sys.modules["numba"].__version__, "0.69", error) from error


def compiler_locks() -> list[Any]:
    """Returns the `RLock`s of Numba and llvmlite, in the order in which a compile takes them."""
    try:
        numba, llvm = sys.modules["numba.core.compiler_lock"], sys.modules["llvmlite.binding.ffi"]
        return [numba.global_compiler_lock._lock, llvm.lib._lock._lock]
    except (KeyError, AttributeError):  # They are not imported yet, or have moved.
        return []


def use_disk_cache(compiled: Any, identity: Callable[[], Any]) -> None:
    """Keeps a function's machine code in keysift's disk cache, under a name that depends on `identity()`."""
    with contextlib.suppress(*_CHANGED):
        compiled._cache = _cache_class()(identity)


@functools.cache
def _cache_class() -> Any:
    from numba.core import caching, compiler, config, serialize

    from keysift.core import cache

    class DiskCache(caching.NullCache):
        def __init__(self, identity: Callable[[], Any]) -> None:
            self._identity = identity

        def _name(self, signature: Any, context: Any) -> str:
            machine = context.codegen().magic_tuple(), config.BOUNDSCHECK
            return cache.digest(self._identity(), str(signature), machine) + ".cpu"

        def load_overload(self, signature: Any, context: Any) -> Any:
            with contextlib.suppress(*_CHANGED):
                context.refresh()
                stored = cache.read(self._name(signature, context))
                return stored and compiler.CompileResult._rebuild(context, *pickle.loads(stored))

        def save_overload(self, signature: Any, result: Any) -> None:
            with contextlib.suppress(*_CHANGED):
                if not result.library.has_dynamic_globals:
                    cache.write(self._name(signature, result.target_context), serialize.dumps(result._reduce()))

    return DiskCache


def c_function(function: Callable[..., Any], signature: Any, identity: Callable[[], Any]) -> Any:
    """Does what `numba.cfunc` does, through the disk cache and without reference counts."""
    with _needed():
        from numba.core.ccallback import CFunc

        options = {"error_model": "numpy", "_nrt": False}
        compiled = CFunc(function, (signature.args, signature.return_type), {}, options)
    use_disk_cache(compiled, identity)
    compiled.compile()
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """Compiles a function for other kernels to inline, without wrappers or reference counts.

    Numba would compile it anew for each constant that a caller passes, although inlining folds those anyway.
    """
    numba = sys.modules["numba"]
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    with contextlib.suppress(*_CHANGED):
        options["pipeline_class"] = _helper_compiler()
    compiled = numba.njit(error_model="numpy", forceinline=True, **options)(function)
    with contextlib.suppress(*_CHANGED):
        resolve, unliteral = compiled.get_call_template, numba.types.unliteral
        compiled.get_call_template = lambda kinds, *others: resolve(tuple(map(unliteral, kinds)), *others)
    return compiled


@functools.cache
def _helper_compiler() -> Any:
    """Returns a pipeline that stops at LLVM IR. A helper never runs alone, and each kernel optimizes its own copy."""
    from numba.core import codegen, compiler

    # Overriding only some of these would leave a kernel without its helper's code, so a missing one must raise here.
    for name in "_optimize_final_module", "_get_module_for_linking", "_ensure_finalized":
        getattr(codegen.JITCodeLibrary, name)

    class Library(codegen.JITCodeLibrary):
        def _optimize_final_module(self) -> None:
            with _needed():
                self.for_kernels = self._final_module.clone()
            for function in self.for_kernels.functions:
                if not function.is_declaration and function.linkage.name == "external":
                    function.linkage = "linkonce_odr"
            for function in self._final_module.functions:
                if not function.is_declaration:
                    function.linkage = "available_externally"  # LLVM makes no machine code for these.

        def _get_module_for_linking(self) -> Any:
            self._ensure_finalized()
            with _needed():
                return self.for_kernels

    class Compiler(compiler.Compiler):
        def compile_extra(self, function: Any) -> Any:
            with contextlib.suppress(*_CHANGED):
                self.state.library = Library(self.state.targetctx.codegen(), function.__qualname__)
            return super().compile_extra(function)

    return Compiler


@functools.cache
def parallel_for_compiler() -> Any:
    """Returns a pipeline that lets a kernel of `(part, parts, ...)` hand itself to the thread pool.

    Called with minus the pool's address for `part`, the kernel has the pool call it for every part. So its arguments
    are converted from Python once, and not once a thread. A kernel without that prologue would take the address for a
    part's number, so each compile checks that it was added.
    """
    with _needed():
        from numba.core import compiler, compiler_machinery, lowering, typed_passes

        class Lower(lowering.Lower):
            def setup_function(self, description: Any) -> None:
                with _needed():
                    super().setup_function(description)
                    _add_prologue(self)

        @compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
        class Lowering(typed_passes.NativeLowering):
            _name = "keysift_parallel_for"
            lowering_class = Lower

        class Compiler(compiler.CompilerBase):
            def define_pipelines(self) -> list[Any]:
                with _needed():
                    pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
                    native = typed_passes.NativeLowering
                    pipeline.passes = [(Lowering if step is native else step, text) for step, text in pipeline.passes]
                    pipeline.finalize()
                return [pipeline]

            def compile_extra(self, function: Any) -> Any:
                result = super().compile_extra(function)
                with _needed():
                    if not self.state.metadata.get(Lowering._name):
                        raise AttributeError("it did not call keysift's lowering")
                return result

    return Compiler


def _add_prologue(lowerer: Any) -> None:
    from llvmlite import ir

    word = ir.IntType(64)
    kernel, builder = lowerer.function, lowerer.builder
    kernel.attributes.add("noinline")  # Or its body would be compiled once for each caller.
    part, parts = lowerer.call_conv.get_arguments(kernel)[:2]
    record = ir.LiteralStructType(kernel.ftype.args)
    arguments = builder.alloca(record)
    with builder.if_then(builder.icmp_signed("<", part, word(0)), likely=False):
        saved = record(ir.Undefined)
        for field, argument in enumerate(kernel.args):
            saved = builder.insert_value(saved, argument, field)
        builder.store(saved, arguments)
        pool, function = builder.neg(part), _one_part(kernel, kernel.args.index(part))
        work = builder.load(builder.inttoptr(pool, ir.FunctionType(word, [word] * 5).as_pointer().as_pointer()))
        job = builder.ptrtoint(function, word), builder.ptrtoint(arguments, word), parts
        builder.ret(builder.trunc(builder.call(work, [pool, word(0), *job]), kernel.ftype.return_type))
    lowerer.metadata["keysift_parallel_for"] = True


def _one_part(kernel: Any, position: int) -> Any:
    """Returns `status(arguments, part)`, which calls the kernel on a record of its arguments, with `part` replaced."""
    from llvmlite import ir

    word, record = ir.IntType(64), ir.LiteralStructType(kernel.ftype.args)
    function = ir.Function(kernel.module, ir.FunctionType(word, [word, word]), f"{kernel.name}.part")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    saved = builder.load(builder.inttoptr(function.args[0], record.as_pointer()))
    arguments = [builder.extract_value(saved, field) for field in range(len(record))]
    arguments[position] = function.args[1]
    builder.ret(builder.sext(builder.call(kernel, arguments), word))
    return function
