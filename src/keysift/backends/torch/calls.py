"""Any call's arguments in the few types that a PyTorch operator takes.

Tensors and numbers go into lists, where a compiler can treat them as variables. The rest is a Python literal that
says how to put them together again, in this process or another.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from keysift.backends import trees
from keysift.core import dtypes

SCHEMA = "str form, Tensor[] tensors, SymInt[] integers, float[] floats"


def pack(value: Any) -> tuple[str, list[Any], list[int], list[float]]:
    parts: dict[str, list[Any]] = {"tensor": [], "integer": [], "float": []}
    return _form(value, parts), parts["tensor"], parts["integer"], parts["float"]


def _form(value: Any, parts: dict[str, list[Any]]) -> str:
    if isinstance(value, np.ndarray):  # Dynamo makes a 0-d array of a NumPy scalar, which is to be taken by value.
        parts["tensor"].append(torch.as_tensor(value))
        return "('tensor',)" if value.ndim else "('scalar',)"
    if isinstance(value, range):
        value = list(value)
    if isinstance(value, torch.Tensor):
        parts["tensor"].append(value.detach())
        return "('tensor',)"
    if value is None or isinstance(value, (bool, str)):
        return f"('constant', {value!r})"
    if isinstance(value, (int, torch.SymInt)):
        if isinstance(value, int) and (value >= 2**63 or value < -(2**63)):  # A symbol would get a guard.
            return f"('constant', {value!r})"
        parts["integer"].append(value)
        return "('integer',)"
    if isinstance(value, float):
        parts["float"].append(value)
        return "('float',)"
    if isinstance(value, dtypes.DType):
        return f"('dtype', {value.name!r})"
    root, children = (trees.LIST, value) if isinstance(value, list) else trees.open_root(value)
    if root.kind == "leaf":
        raise TypeError(f"a compiled call takes tensors, numbers and pytrees of those, got {type(value).__name__}")
    inner = "".join([_form(child, parts) + ", " for child in children])
    name = (root.type.__module__, root.type.__qualname__) if root.kind in ("namedtuple", "dataclass") else ()
    return f"({root.kind!r}, {name!r}, {root.keys!r}, [{inner}])"


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def unpack(form: str, tensors: list[Any], integers: list[int], floats: list[float]) -> Any:
    return _build(_parse(form), {"tensor": iter(tensors), "integer": iter(integers), "float": iter(floats)})


def _build(form: tuple[Any, ...], parts: dict[str, Iterator[Any]]) -> Any:
    kind = form[0]
    if kind in parts:
        return next(parts[kind])
    if kind == "scalar":
        tensor = next(parts["tensor"])
        return tensor.numpy(force=True)[()] if type(tensor) is torch.Tensor else tensor  # A fake one has no number.
    if kind == "constant":
        return form[1]
    if kind == "dtype":
        native = getattr(torch, form[1])
        return dtypes.BY_NAME.get(form[1]) or dtypes.opaque(native, native.itemsize)
    _, name, keys, forms = form
    children = [_build(child, parts) for child in forms]
    cls = trees.find_class(kind, name[0], name[1], keys) if name else {"list": list, "tuple": tuple}.get(kind)
    return trees.join(trees.Structure(kind, cls, keys), children)
