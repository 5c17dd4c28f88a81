"""When a library changes a private name, keysift goes on without it or says which version to install."""

import ctypes
import sys
import threading
import types
import warnings

import numpy as np
import pytest

import keysift as ks
from keysift.backends.torch import hooks as torch_hooks
from keysift.core import interrupts
from keysift.cpu import hooks as numba_hooks


def test_torch_calls_go_on_without_the_quick_test_for_tracers(monkeypatch):
    torch = pytest.importorskip("torch")
    with monkeypatch.context() as patch:
        patch.setattr(torch.utils, "_python_dispatch", types.SimpleNamespace())
        patch.setattr(torch_hooks, "_quick", [])
        assert ks.Indexer().insert(torch.tensor([7, 3, 7])).tolist() == [0, 1, 0]
        patch.delattr(torch._C, "_get_dispatch_mode")
        with pytest.raises(RuntimeError, match="pip install 'torch<"):
            ks.Indexer().insert(torch.tensor([7]))


def test_cuda_entry_points_have_public_substitutes(monkeypatch):
    torch = pytest.importorskip("torch")
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
        patch.setattr(torch.cuda, "current_stream", lambda index: types.SimpleNamespace(cuda_stream=100 + index))
        device, stream, is_capturing, _ = torch_hooks.cuda_entry_points()
        assert stream(1) == 101
    assert (device, is_capturing) == (torch.cuda.current_device, torch.cuda.is_current_stream_capturing)


def test_kernels_compile_without_numbas_serialization(monkeypatch, tmp_path):
    from numba.core import compiler

    from keysift.cpu import jit

    monkeypatch.setenv("KEYSIFT_CACHE_DIR", str(tmp_path))
    monkeypatch.delattr(compiler.CompileResult, "_reduce")
    assert jit.kernel(lambda x: x + 1)(2) == 3
    assert not list(tmp_path.iterdir())


def scaled_twice():
    from keysift.cpu import jit

    scale = jit.helper(lambda x, factor: x * factor)
    return scale, jit.kernel(lambda x: scale(x, 2) + scale(x, 5))


def test_a_helper_is_compiled_once_for_all_constants_and_only_into_its_callers(monkeypatch, tmp_path):
    monkeypatch.setenv("KEYSIFT_CACHE_DIR", str(tmp_path))
    scale, kernel = scaled_twice()
    assert kernel(3) == 21
    [signature] = scale.signatures
    assert "available_externally" in scale.inspect_llvm(signature)


def test_helpers_compile_without_their_own_pipeline(monkeypatch, tmp_path):
    from numba.core import codegen

    monkeypatch.setenv("KEYSIFT_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "JITCodeLibrary", object)
        patch.setattr(numba_hooks, "_helper_compiler", numba_hooks._helper_compiler.__wrapped__)
        scale, kernel = scaled_twice()
    assert kernel(3) == 21
    assert "available_externally" not in scale.inspect_llvm(scale.signatures[0])


def test_a_parallel_kernel_is_refused_if_numba_skips_our_lowering(monkeypatch, tmp_path):
    from keysift.cpu import jit, pool

    monkeypatch.setenv("KEYSIFT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba_hooks, "_add_prologue", lambda lowerer: None)
    with pytest.raises(RuntimeError, match="pip install 'numba<"):
        pool.run(jit.parallel(lambda part, parts: None), 1)


def test_forks_go_on_without_numbas_locks(monkeypatch):
    from numba.core import compiler_lock

    assert len(numba_hooks.compiler_locks()) == 2
    monkeypatch.delattr(compiler_lock, "global_compiler_lock")
    assert numba_hooks.compiler_locks() == []


def test_jax_says_which_version_to_install(monkeypatch):
    jax = pytest.importorskip("jax")
    from keysift.backends.jax import hooks

    monkeypatch.setattr(jax, "typeof", lambda array: object())
    with pytest.raises(RuntimeError, match="pip install 'jax<"):
        hooks.varying_axes(np.zeros(1))
    assert not hooks.is_unfit_export(object(), "keysift")


def test_the_main_threads_word_is_found_from_any_thread():
    found = [interrupts._connect()]
    thread = threading.Thread(target=lambda: found.append(interrupts._connect()))
    thread.start()
    thread.join()
    assert [(word[0], unsaid) for word, unsaid in found] == [(threading.main_thread().ident, [])] * 2


def other_word():
    word = memoryview(bytearray(8)).cast("L")
    word[0] = threading.get_ident()
    return word


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (interrupts, "_KNOWN_VERSIONS", ((3, 0), (3, sys.version_info[1] - 1)), "this version of Python"),
        (interrupts, "get_ident", lambda: 12345, "gevent"),
        (ctypes, "PYFUNCTYPE", lambda result: lambda symbol: lambda: 0x1234567, "not laid out"),
        (interrupts, "_find_main_thread_word", other_word, "does not behave"),
    ],
)
def test_writes_that_are_open_to_signals_say_so_once(monkeypatch, owner, name, value, reason):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        word, unsaid = interrupts._connect()
    monkeypatch.setattr(interrupts, "_main_thread", word)
    monkeypatch.setattr(interrupts, "_unsaid", unsaid)
    ix = ks.Indexer()
    with pytest.warns(RuntimeWarning, match=reason):
        ix.insert([7])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ix.insert([3, 7]).tolist() == [1, 0]
