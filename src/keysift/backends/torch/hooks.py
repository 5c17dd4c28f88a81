"""Every use of PyTorch's private names. Importing this file does not import PyTorch.

Where a name is gone, keysift takes a slower public route, or else says which version to install.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from keysift.errors import unsupported_release

Function = TypeVar("Function", bound=Callable[..., Any])

DUAL_LEVEL = "_current_level"
"""This attribute of `forward_ad` is negative while no tensor can have a tangent."""
_BUILTINS = max, min, math.pow
_quick: list[Any] = []
"""Holds what `is_compiling` looks up, since PyTorch's attributes are slow to read."""


@contextlib.contextmanager
def _needed() -> Iterator[Any]:
    """Yields PyTorch, for the use of private names that have no substitute."""
    torch = sys.modules["torch"]
    try:
        yield torch
    except (AttributeError, ImportError) as error:
        raise unsupported_release("torch", torch.__version__, "2.14", error) from error


def is_compiling() -> bool:
    """Returns whether one of PyTorch's tracers is following the caller. Every eager call asks this."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    try:
        if not _quick:
            _quick[:] = torch.utils._python_dispatch, torch._C._is_tracing
        dispatch, is_tracing = _quick
        if not (dispatch._is_in_torch_dispatch_mode or is_tracing()):
            return False
    except AttributeError:
        pass
    return is_recording()


def is_recording() -> bool:
    """Returns whether a tracer that watches operators, and so cannot see a kernel's launch, is at work in this thread.

    Those are `torch.export`, `make_fx`, fake tensors and `torch.jit.trace`.
    """
    with _needed() as torch:
        keys = torch._C._TorchDispatchModeKey
        modes = (
            *map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE)),
            torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY),
        )
        return torch.jit.is_tracing() or any(mode is not None for mode in modes)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides what runs inside from the tracers that watch operators."""
    with contextlib.ExitStack() as stack:
        with _needed() as torch:
            stack.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())
            torch._C._set_tracing_state(None)
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


def is_symbolic(tensor: Any) -> bool:
    """Returns whether a subclass is one that `torch.export` or `make_fx` traces with, or wraps such a one."""
    if type(tensor).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__:
        return False
    with _needed():
        from torch._subclasses import fake_tensor, functional_tensor

        return isinstance(tensor, functional_tensor.FunctionalTensor) or fake_tensor.is_fake(tensor)


def is_transformed(tensor: Any) -> bool:
    """Returns whether a tensor is the wrapper of a `torch.func` transform."""
    with _needed() as torch:
        return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor))


def transform_test() -> Callable[[], bool]:
    """Returns a function that says whether the caller runs under a `torch.func` transform."""
    with _needed() as torch:
        return cast(Callable[[], bool], torch._C._are_functorch_transforms_active)


def layers_of(tensor: Any) -> list[Any]:
    """Returns a tensor, and each tensor that transforms have wrapped in it."""
    with _needed() as torch:
        layers = [tensor]
        while torch._C._functorch.is_functorch_wrapped_tensor(layers[-1]):
            layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
        return layers


def is_gradient_layer(tensor: Any) -> bool:
    with _needed() as torch:
        return bool(torch._C._functorch.is_gradtrackingtensor(tensor))


def untransformed() -> Any:
    """Returns a context in which no `torch.func` transform is active."""
    with _needed() as torch:
        return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def is_lazy_zeros(tensor: Any) -> bool:
    with _needed():
        return bool(tensor._is_zerotensor())


def breaks_graph(function: Function) -> Function:
    """Keeps Dynamo out of a function. Unlike `torch.compiler.disable`, the private form does not import Dynamo."""
    torch = sys.modules["torch"]
    return cast(Function, getattr(torch, "_disable_dynamo", torch.compiler.disable)(function))


def untraced(function: Function) -> Function:
    """Keeps Dynamo out of a function, without importing PyTorch."""
    disabled: list[Any] = []

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        if max is _BUILTINS[0]:
            return disabled[0](*arguments, **keywords)
        # `torch.export` replaces these three, and a Numba that is imported or compiles meanwhile fails for good.
        replaced, (builtins.max, builtins.min, math.pow) = (max, min, math.pow), _BUILTINS
        try:
            return disabled[0](*arguments, **keywords)
        finally:
            builtins.max, builtins.min, math.pow = replaced

    return cast(Function, call)


def cuda_entry_points() -> tuple[Any, Any, Any, Any]:
    """Returns functions for the current device, a device's raw stream, whether it is capturing, and a new tensor.

    Inductor's generated code uses the private ones. The public ones cost several times as much.
    """
    torch = sys.modules["torch"]
    try:
        queries = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, torch._C._cuda_isCurrentStreamCapturing
        return *queries, torch._C._dynamo.guards._empty_strided_cuda
    except AttributeError:
        return (
            torch.cuda.current_device,
            lambda index: torch.cuda.current_stream(index).cuda_stream,
            torch.cuda.is_current_stream_capturing,
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
        )
