"""A container's settings to and from JSON."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keysift.backends import trees
from keysift.backends.library import LIBRARIES
from keysift.backends.numpy import dtype_of, numpy_dtype
from keysift.core import dtypes
from keysift.core.dtypes import DType


def encode(value: Any) -> Any:
    if isinstance(value, DType):
        return {"dtype": _dtype_name(value)}
    if isinstance(value, trees.Structure):
        return _encode_tree(value)
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"cannot save {value!r}: the keys of a dict of values must be strings, numbers or tuples of them")


def decode(value: Any, library: str | None) -> Any:
    if isinstance(value, list):
        return tuple(decode(item, library) for item in value)
    if not isinstance(value, dict):
        return value
    return decode_dtype(value["dtype"], library) if "dtype" in value else _as_seen_here(_decode_tree(value))


def _as_seen_here(saved: trees.Structure) -> trees.Structure:
    """A dataclass that is registered with JAX is opened by JAX, provided that its leaves keep their order."""
    markers = [np.array(number) for number, _ in enumerate(trees.leaf_names(saved, ""))]
    leaves, seen = trees.flatten(trees.unflatten(saved, markers))
    return seen if list(map(id, leaves)) == list(map(id, markers)) else saved


def _dtype_name(dtype: DType) -> Any:
    native = dtype.native
    if isinstance(native, np.dtype) and (native.names or native.kind in "SU"):
        return np.lib.format.dtype_to_descr(native)
    return dtype.name


def decode_dtype(name: Any, library: str | None) -> DType:
    if isinstance(name, str) and name in dtypes.BY_NAME:
        return dtypes.named(name)
    if library and (dtype := LIBRARIES[library].own_dtype(name)):
        return dtype
    if isinstance(name, str) and name.startswith(("float", "int", "uint")):
        native = numpy_dtype(DType(name, 0, "o"))
    else:
        native = np.lib.format.descr_to_dtype(name)
    if native.hasobject:
        raise ValueError(f"{name!r} holds Python objects")
    return dtype_of(native)


def _encode_tree(tree: trees.Structure) -> dict[str, Any]:
    kind, cls = tree.kind, tree.type
    if kind == "jax":
        kind, cls = "dataclass", tree.type.node_data()[0]
        if not dataclasses.is_dataclass(cls) or {field.name for field in dataclasses.fields(cls)} != set(tree.keys):
            raise TypeError(f"cannot save values of {cls}: use dicts, tuples, or dataclasses without static fields")
    encoded = {"tree": kind, "keys": encode(tree.keys), "children": encode(tree.children)}
    if kind in ("namedtuple", "dataclass"):
        encoded["class"] = [cls.__module__, cls.__qualname__]
    return encoded


def _decode_tree(value: dict[str, Any]) -> trees.Structure:
    kind, keys, children = value["tree"], decode(value["keys"], None), tuple(map(_decode_tree, value["children"]))
    if kind in ("leaf", "none"):
        return trees.LEAF if kind == "leaf" else trees.NONE
    if len(set(keys)) != len(children):
        raise ValueError(f"a {kind} of values has {len(children)} parts, but the keys {keys}")
    if kind in ("namedtuple", "dataclass"):
        module, name = value["class"]
        return trees.Structure(kind, trees.find_class(kind, module, name, keys), keys, children)
    return trees.Structure(kind, {"dict": dict, "list": list, "tuple": tuple}[kind], keys, children)
