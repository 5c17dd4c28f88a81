"""`pack` and `unpack`."""

from __future__ import annotations

from typing import Any

from keysift.backends import Backend, as_dtype, backend_of, columns, is_literal, literals, require_numbers, trees
from keysift.core.dtypes import BOOL, INT32, UINT32, DType
from keysift.packing.ops import PACK, UNPACK


def pack(tree: Any, like: Any = None) -> Any:
    """Join each entry of a pytree or a frame into uint32 `[..., words]`, to serve as a key with `key_shape=(words,)`.

    `like` is one entry, without batch axes. It gives each leaf's inner shape, and the dtype that the leaf converts to
    without loss. Without it, the leaves' first axis is the batch. Two entries have equal words exactly if all their
    leaves are equal, where `-0.0` equals `0.0` and all NaNs are equal. The call does not wait for the GPU.

    >>> ks.pack({"x": np.uint16([1, 2]), "y": np.uint16([0, 1])}).tolist()
    [[1], [65538]]
    """
    leaves, structure = _flatten(tree, "tree")
    backend = _backend_of(leaves)
    entry = None
    if like is not None:
        entry, like_structure = _describe(like, backend)
        whole = tree if like_structure.kind == "leaf" else trees.unflatten(structure, leaves)
        leaves, structure = trees.flatten_like(whole, like_structure, "tree"), like_structure
    names = trees.leaf_names(structure, "tree")
    arrays = [_take(backend, leaf, names[i], entry[i][1] if entry else None) for i, leaf in enumerate(leaves)]
    batch = None
    for i, array in enumerate(arrays):
        shape = tuple(array.shape)
        if entry is None and not shape:
            raise ValueError(f"{names[i]} has no batch axis; to pack one entry, pass it as `like` too")
        inner = entry[i][0] if entry else shape[1:]
        axes = len(shape) - len(inner)
        if axes < 0 or shape[axes:] != inner:
            raise ValueError(f"the shape of {names[i]} must end with {inner}, as in `like`; got {shape}")
        if batch is not None and shape[:axes] != batch:
            raise ValueError(f"{names[i]} must have the batch shape of {names[0]}, {batch}; got {shape[:axes]}")
        batch = shape[:axes]
    return backend.run(PACK, [arrays[i] for i in _order(structure)], axes)[0]


def unpack(words: Any, like: Any) -> Any:
    """Return the tree that `pack` made these words from, with the batch axes of `words`. A frame comes back as a dict.

    `like` is one entry, or a frame with the same columns. The call does not wait for the GPU.

    >>> ks.unpack([[1], [65538]], {"x": np.uint16(0), "y": np.uint16(0)})["x"].tolist()
    [1, 2]
    """
    backend = backend_of(words, "words")
    words = backend.asarray(words, "words", UINT32 if is_literal(words) else None)
    if backend.dtype(words) is not UINT32 and backend.dtype(words) is not INT32:
        raise TypeError(f"words must be uint32, as from pack, or the same bits as int32; got {backend.dtype(words)}")
    entry, structure = _describe(like, backend)
    order = _order(structure)
    leaves = dict(zip(order, backend.run(UNPACK, (words,), tuple([entry[i] for i in order])), strict=True))
    return trees.unflatten(structure, [leaves[i] for i in range(len(order))])


def _flatten(tree: Any, name: str, first_row: bool = False) -> tuple[list[Any], trees.Structure]:
    """Flattens a tree in which each frame is a dict of its columns; with `first_row`, of one entry of each."""
    leaves, structure = trees.flatten(tree)
    if not leaves:
        raise ValueError(f"{name} must hold at least one array, got {tree!r}")
    names = trees.leaf_names(structure, name)
    opened = [columns.split(leaf, names[i], first_row) for i, leaf in enumerate(leaves)]
    if not any(isinstance(leaf, dict) for leaf in opened):
        return opened, structure
    return _flatten(trees.unflatten(structure, opened), name)


def _backend_of(leaves: list[Any]) -> Backend:
    """Returns that of the first leaf on a GPU, or else of the first that is not NumPy's."""
    backends = [backend_of(leaf, "tree") for leaf in leaves]
    chosen = [each for each in backends if each.on_gpu] or [each for each in backends if each.library != "numpy"]
    return (chosen or backends)[0]


def _describe(like: Any, backend: Backend) -> tuple[list[tuple[tuple[int, ...], DType]], trees.Structure]:
    """Returns the shape and dtype of each leaf of an entry. Python numbers get the dtype that `backend` gives them."""
    leaves, structure = _flatten(like, "like", first_row=True)
    entry = []
    for leaf, name in zip(leaves, trees.leaf_names(structure, "like"), strict=True):
        example = leaf if hasattr(leaf, "shape") and hasattr(leaf, "dtype") else backend.asarray(leaf, name)
        entry.append((tuple(example.shape), as_dtype(example.dtype, f"the dtype of {name}")))
    return entry, structure


def _take(backend: Backend, leaf: Any, name: str, dtype: DType | None) -> Any:
    if dtype is not None and dtype.is_float and is_literal(leaf):
        literals.require_unrounded(leaf, name, dtype)
    array = backend.asarray(leaf, name, dtype)
    if backend.dtype(array) is not BOOL:
        require_numbers(backend.dtype(array), name)
    return array


def _order(structure: trees.Structure, first: int = 0) -> list[int]:
    """Returns the leaves' numbers in the order of the words: by position in tuples and lists, and otherwise by name."""
    if structure.kind == "leaf":
        return [first]
    parts = {}
    for key, child in zip(structure.keys, structure.children, strict=True):
        parts[key] = _order(child, first)
        first += len(parts[key])
    keys = structure.keys if structure.kind == "namedtuple" else sorted(parts, key=lambda key: (type(key) is str, key))
    return [number for key in keys for number in parts[key]]
