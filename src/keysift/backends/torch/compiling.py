"""Containers under `torch.compile`, `torch.export` and `make_fx`.

A traced call becomes the operator `call`, which runs the ordinary method, lock and growth included, and finds the
container by a one-element tensor, its handle. The state is no input of the graph, so growth recompiles nothing.
`commit` then takes a receipt from `call` and is declared to change the handle, which keeps calls alive and in order.
(PyTorch lets no single operator both change a tensor and return a list.)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from keysift.backends import trees
from keysift.backends.base import Array
from keysift.backends.torch.calls import SCHEMA, pack, unpack
from keysift.backends.torch.eager import BY_HANDLE, TorchBackend
from keysift.backends.torch.hooks import breaks_graph, is_compiling, unrecorded
from keysift.backends.torch.traced import require_traceable
from keysift.core.operation import Spec
from keysift.errors import refuse_torchscript

_LIBRARY = torch.library.Library("keysift", "FRAGMENT")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
_LIBRARY.define(f"call(Tensor handle, {SCHEMA}) -> Tensor[]", tags=_TAGS)
_LIBRARY.define("commit(Tensor(a!) handle, Tensor receipt) -> ()", tags=_TAGS)


def _call(handle: Array, form: str, tensors: list[Array], integers: list[int], floats: list[float]) -> list[Array]:
    name, arguments, keywords, specs, device = unpack(form, tensors, integers, floats)
    container = BY_HANDLE.get(int(handle))
    if container is None:
        raise RuntimeError(
            f"this program calls `{name}` on a keysift container that is gone, or lives in the process that exported "
            "it; save the model's `state_dict` or the container itself, load that here, and export again"
        )
    member = getattr(container, name)
    results = trees.flatten(member(*arguments, **keywords) if callable(member) else member)[0]
    backend = TorchBackend(torch.device(device))
    if [(*backend.spec(result), result.device) for result in results] != [(*spec, backend.device) for spec in specs]:
        raise RuntimeError(
            f"{type(container).__name__}.{name} was compiled before the container's shapes and device were settled; "
            "give them to its constructor, or write to it once before compiling"
        )
    return [handle.clone(), *results]


def _call_fake(handle: Array, form: str, tensors: list[Array], integers: list[int], floats: list[float]) -> list[Array]:
    *_, specs, device = unpack(form, tensors, integers, floats)
    return [handle.clone(), *(TorchBackend(torch.device(device)).empty(*spec) for spec in specs)]


def _commit(handle: Array, receipt: Array) -> None:
    pass


def _refuse_vmap(*arguments: Any) -> None:
    raise TypeError("a container's call cannot be traced under `torch.func.vmap`; give it the whole batch of keys")


for _name, _real, _fake in (("call", _call, _call_fake), ("commit", _commit, _commit)):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"keysift::{_name}", _fake, lib=_LIBRARY)
_LIBRARY.impl("call", _refuse_vmap, "FuncTorchBatched")


@breaks_graph
def _break_graph(method: Callable[..., Any], is_declared: bool, container: Any, arguments: Any, keywords: Any) -> Any:
    """Runs a call that waits for the GPU, or whose container's dtypes are not settled.

    Only Dynamo can leave a gap in its graph. For other tracers the call must have nothing to do with theirs.
    """
    if not is_compiling():
        return method(container, *arguments, **keywords)
    name, leaves = method.__name__, trees.flatten((*arguments, *keywords.values()))[0]
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves) or (container._handle is not None and name[0] != "_"):
        unsettled = ", until the container holds tensors of known dtypes," if is_declared else ""
        require_traceable(f"{type(container).__name__}.{name}{unsettled}")
    with unrecorded():
        return method(container, *arguments, **keywords)


def trace(container: Any, name: str, guarded: Any, results: Any, assemble: Any, arguments: Any, keywords: Any) -> Any:
    """Stands in for a container's method, which `guarded` runs under the lock. `traceable` explains its rules."""
    if results is None or container._handle is None or not container._has_dtypes():
        return _break_graph(guarded, results is not None, container, arguments, keywords)
    if torch.jit.is_tracing():
        refuse_torchscript()
    specs = results(container, *arguments, **keywords)
    receipt, *arrays = torch.ops.keysift.call(*operator_arguments(container, name, specs, arguments, keywords))
    torch.ops.keysift.commit(container._handle, receipt)
    if assemble is not None:
        return assemble(container, arrays)
    return tuple(arrays) if len(arrays) > 1 else arrays[0] if arrays else None


def operator_arguments(container: Any, name: str, specs: list[Spec], arguments: Any, keywords: Any) -> tuple[Any, ...]:
    if container._backend is not None:
        device = container._backend.device
    else:
        given = [value for value in (*arguments, *keywords.values()) if isinstance(value, torch.Tensor)]
        device = given[0].device if given else "cpu"
    return container._handle, *pack((name, arguments, keywords, tuple(specs), str(device)))
