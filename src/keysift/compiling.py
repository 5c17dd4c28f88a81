"""Containers under `torch.compile`, `torch.export` and `make_fx`.

A traced call becomes the operator `call`, which runs the ordinary method, lock and growth included, and finds the
container by a one-element tensor, its handle. The state is no input of the graph, so growth recompiles nothing.
`commit` then takes a receipt from `call` and is declared to change the handle, which keeps calls alive and in order.
(PyTorch lets no single operator both change a tensor and return a list.)
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from keysift.backends import Array, trees
from keysift.backends.registry import is_compiling
from keysift.backends.torch.calls import SCHEMA, pack, unpack
from keysift.backends.torch.eager import TorchBackend
from keysift.backends.torch.traced import refuse_vmap, require_traceable
from keysift.container import BY_HANDLE
from keysift.core.dtypes import BOOL, INT64
from keysift.core.operation import Spec
from keysift.errors import refuse_torchscript
from keysift.hashing import Found, HashMap
from keysift.queueing import Popped, PriorityQueue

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


for _name, _real, _fake in (("call", _call, _call_fake), ("commit", _commit, _commit)):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"keysift::{_name}", _fake, lib=_LIBRARY)
_LIBRARY.impl("call", refuse_vmap, "FuncTorchBatched")


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        with _disable_current_modes():
            yield
    finally:
        torch._C._set_tracing_state(state)


@torch._disable_dynamo
def _break_graph(method: Callable[..., Any], container: Any, *arguments: Any, **keywords: Any) -> Any:
    """This call waits for the GPU, or its container's dtypes are not settled.

    Only Dynamo can leave a gap in its graph. For other tracers the call must have nothing to do with theirs.
    """
    if not is_compiling():
        return method(container, *arguments, **keywords)
    name, leaves = method.__name__, trees.flatten((*arguments, *keywords.values()))[0]
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves) or (container._handle is not None and name[0] != "_"):
        unsettled = ", until the container holds tensors of known dtypes," if name in _RESULTS else ""
        require_traceable(f"{type(container).__name__}.{name}{unsettled}")
    with _unrecorded():
        return method(container, *arguments, **keywords)


def trace(container: Any, name: str, method: Any, guarded: Any, arguments: Any, keywords: Any) -> Any:
    """What a tracer sees in place of a container's method, which `guarded` runs under the lock."""
    if name == "index_select" and keywords.get("default") is not None:
        return method(container, *arguments, **keywords)  # A `lookup`, and differentiable PyTorch calls.
    if name not in _RESULTS or container._handle is None or not _has_dtypes(container):
        return _break_graph(guarded, container, *arguments, **keywords)
    if torch.jit.is_tracing():
        refuse_torchscript()
    packed, assemble = operator_arguments(container, name, arguments, keywords)
    receipt, *results = torch.ops.keysift.call(*packed)
    torch.ops.keysift.commit(container._handle, receipt)
    return assemble(results)


def operator_arguments(container: Any, name: str, arguments: Any, keywords: Any) -> tuple[Any, _Assemble]:
    specs, assemble = _RESULTS[name](container, *arguments, **keywords)
    if container._backend is not None:
        device = container._backend.device
    else:
        given = [value for value in (*arguments, *keywords.values()) if isinstance(value, torch.Tensor)]
        device = given[0].device if given else "cpu"
    return (container._handle, *pack((name, arguments, keywords, tuple(specs), str(device)))), assemble


def _has_dtypes(container: Any) -> bool:
    if isinstance(container, PriorityQueue):
        return container._key_dtype is not None and container._values is not None
    return container._key is not None and not (isinstance(container, HashMap) and container._value is None)


# Each method's results, from shapes alone, and how to put them together.

_Assemble = Callable[[list[Array]], Any]
_Results = tuple[list[Spec], _Assemble]


def _plain(*specs: Spec) -> _Results:
    return list(specs), lambda results: tuple(results) if len(results) > 1 else results[0] if results else None


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, (list, tuple, range)):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _batch(container: Any, keys: Any) -> tuple[int, ...]:
    shape = _shape(keys)
    is_empty_list = isinstance(keys, (list, tuple, range)) and not keys
    return shape if is_empty_list else shape[: len(shape) - len(container._key_shape)]


def _values(m: Any, keys: Any) -> Spec:
    return Spec((*_batch(m, keys), *(m._value_shape or ())), m._value)


def _insert(container: Any, keys: Any, *_: Any, **options: Any) -> _Results:
    batch = _batch(container, keys)
    ids = [] if isinstance(container, HashMap) else [Spec(batch, INT64)]
    flags = [Spec(batch, BOOL)] if options.get("return_won") or options.get("return_new") else []
    return _plain(*ids, *flags)


def _pop(queue: Any, n: int, **_: Any) -> _Results:
    structure, leaves = queue._values
    specs = [Spec((n,), queue._key_dtype), *[Spec((n, *shape), dtype) for shape, dtype in leaves], Spec((n,), BOOL)]
    return specs, lambda results: Popped(results[0], trees.unflatten(structure, results[1:-1]), results[-1])


_RESULTS: dict[str, Callable[..., _Results]] = {
    "insert": _insert,
    "get": lambda m, keys, default=None: _plain(_values(m, keys)),
    "find": lambda m, keys: ([_values(m, keys), Spec(_batch(m, keys), BOOL)], lambda results: Found(*results)),
    "contains": lambda m, keys: _plain(Spec(_batch(m, keys), BOOL)),
    "lookup": lambda ix, keys: _plain(Spec(_batch(ix, keys), INT64)),
    "decode": lambda ix, ids: _plain(Spec((*_shape(ids), *ix._key_shape), ix._key)),
    "pop": _pop,
    "peek": _pop,
    "size": lambda _: _plain(Spec((), INT64)),
    "overflowed": lambda _: _plain(Spec((), BOOL)),
    **{name: lambda *_, **__: _plain() for name in ("erase", "push", "clear")},
}
