"""Pytrees: arrays nested in dicts, lists, tuples, namedtuples and dataclasses."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keysift.backends.torch.hooks import is_compiling


class Structure(NamedTuple):
    """A tree without its leaves. `None` is a tree that has none."""

    kind: str
    """One of leaf, none, dict, list, tuple, namedtuple, dataclass, and jax (a node registered there)."""
    type: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()


LEAF = Structure("leaf")
NONE = Structure("none")
LIST = Structure("list", list)
_MAX_DEPTH = 200


def _is_numbers(value: Any) -> bool:
    """A list of Python numbers, nested or empty, is one array and not a tree."""
    for _ in range(_MAX_DEPTH):
        if type(value) is not list:
            return isinstance(value, int | float | complex | np.generic)
        if not value:
            return True
        value = value[0]
    return False


def open_root(tree: Any) -> tuple[Structure, Sequence[Any]]:
    """Returns a tree's root, and its subtrees."""
    kind = type(tree)
    if tree is None:
        return NONE, ()
    if isinstance(tree, tuple):
        if hasattr(tree, "_fields"):
            return Structure("namedtuple", kind, tree._fields), tree
        return Structure("tuple", tuple, tuple(range(len(tree)))), tree
    if kind is dict or (isinstance(tree, dict) and not hasattr(kind, "__dataclass_fields__")):
        return Structure("dict", dict, tuple(tree)), list(tree.values())
    if isinstance(tree, list) and not _is_numbers(tree):
        return Structure("list", list, tuple(range(len(tree)))), tree
    if hasattr(tree, "__array__") and not hasattr(kind, "__dataclass_fields__"):
        return LEAF, ()
    jax = None if is_compiling() or isinstance(tree, list) else sys.modules.get("jax")
    if jax and not jax.tree_util.all_leaves([tree]):
        return _open_registered(jax, tree)
    if hasattr(kind, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(tree))
        return Structure("dataclass", kind, names), [getattr(tree, name) for name in names]
    return LEAF, ()


def _open_registered(jax: Any, tree: Any) -> tuple[Structure, Sequence[Any]]:
    paths, definition = jax.tree_util.tree_flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = tuple(getattr(step, "name", getattr(step, "key", i)) for i, ((step,), _) in enumerate(paths))
    return Structure("jax", definition, keys), [subtree for _, subtree in paths]


def flatten(tree: Any, depth: int = 0) -> tuple[list[Any], Structure]:
    root, subtrees = open_root(tree)
    if root.kind == "leaf":
        return [tree], LEAF
    if depth > _MAX_DEPTH:
        raise ValueError(f"a pytree of values contains itself, or is nested more than {_MAX_DEPTH} deep")
    leaves: list[Any] = []
    children = []
    for subtree in subtrees:
        more, child = flatten(subtree, depth + 1)
        leaves += more
        children.append(child)
    return leaves, Structure(root.kind, root.type, root.keys, tuple(children))


def flatten_like(tree: Any, structure: Structure, name: str) -> list[Any]:
    """Returns the leaves of a tree that must have a given structure. A dict's keys may come in any order."""
    root, subtrees = open_root(tree)
    if structure.kind == "leaf" and root.kind in ("leaf", "list", "tuple") and all(map(_is_numbers, subtrees)):
        return [tree]
    if (root.kind != structure.kind and {root.kind, structure.kind} != {"jax", "dataclass"}) or set(root.keys) != set(
        structure.keys
    ):
        raise ValueError(f"{name} must be {_describe(structure)}, got {_describe(root)}")
    by_key = dict(zip(root.keys, subtrees, strict=True))
    leaves = []
    for key, child in zip(structure.keys, structure.children, strict=True):
        leaves += flatten_like(by_key[key], child, _path(name, structure, key))
    return leaves


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return _build(structure, iter(leaves))


def leaf_names(structure: Structure, name: str) -> list[str]:
    """Returns how an error message names each leaf, such as `values['cost']`."""
    if structure.kind == "leaf":
        return [name]
    pairs = zip(structure.keys, structure.children, strict=True)
    return [path for key, child in pairs for path in leaf_names(child, _path(name, structure, key))]


def _path(name: str, parent: Structure, key: Any) -> str:
    return f"{name}.{key}" if parent.kind in ("namedtuple", "dataclass") else f"{name}[{key!r}]"


def _describe(root: Structure) -> str:
    if root.kind in ("leaf", "none"):
        return "an array" if root.kind == "leaf" else "None"
    return f"a {root.kind} of {len(root.keys) if root.kind in ('list', 'tuple') else list(root.keys)}"


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure.kind in ("leaf", "none"):
        return next(leaves) if structure.kind == "leaf" else None
    return join(structure, [_build(child, leaves) for child in structure.children])


def join(structure: Structure, children: Sequence[Any]) -> Any:
    """Undoes `open_root`."""
    if structure.kind == "dict":
        return dict(zip(structure.keys, children, strict=True))
    if structure.kind == "namedtuple":
        return structure.type(*children)
    if structure.kind == "jax":
        return structure.type.unflatten(children)
    if structure.kind == "dataclass":
        # The constructor is skipped: a `__post_init__` would transform the fields a second time.
        built = object.__new__(structure.type)
        for key, child in zip(structure.keys, children, strict=True):
            object.__setattr__(built, key, child)
        return built
    return structure.type(children)


def find_class(kind: str, module: str, qualified_name: str, fields: tuple[str, ...]) -> Any:
    """Returns a namedtuple or dataclass by name, if its module is loaded and its fields match; else a look-alike.

    Nothing is imported, so that a name read from a file can run no code.
    """
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        if kind == "namedtuple" and issubclass(found, tuple) and getattr(found, "_fields", None) == fields:
            return found
        if kind == "dataclass" and set(getattr(found, "__dataclass_fields__", ())) == set(fields):
            return found
    return _look_alike(kind, module, qualified_name, fields)


@functools.cache
def _look_alike(kind: str, module: str, qualified_name: str, fields: tuple[str, ...]) -> Any:
    made = (collections.namedtuple if kind == "namedtuple" else dataclasses.make_dataclass)("Values", fields)
    made.__module__, made.__qualname__ = module, qualified_name
    return made
