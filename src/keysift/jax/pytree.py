"""A fixed container as an immutable pytree, whose leaves are its state."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from keysift.backends import Array, Backend, as_dtype
from keysift.backends.jax import hooks
from keysift.backends.jax.backend import backend_of, backend_on, in_shard_map, looking_at_once
from keysift.backends.jax.calls import native_dtype
from keysift.container import Container
from keysift.jax import stamps
from keysift.storage import pickles, snapshot

T = TypeVar("T", bound="Immutable")


@dataclasses.dataclass(frozen=True)
class _Static:
    """A mutable container without its state. Those with equal settings share their traces."""

    settings: tuple[Any, ...]
    shapes: tuple[tuple[int, ...], ...]
    shell: Container = dataclasses.field(compare=False, repr=False)
    stamp: int = dataclasses.field(compare=False, repr=False)
    traced: bool = dataclasses.field(default=False, compare=False, repr=False)
    """Whether it was split from tracers, so that the leaves that join it are a compiled function's results."""

    @functools.cached_property
    def toggled(self) -> _Static:
        """The same but for `traced`. It is kept, since each call of a compiled function asks for it."""
        return dataclasses.replace(self, traced=not self.traced)


class Immutable:
    """Each call lends the state to a mutable container, and reads the new state back from it.

    XLA copies a state before a write unless the write depends on every read of it. So within one trace, the results
    of reads are kept, and the write takes them as operands that it ignores.
    """

    __slots__ = ("_read_results", "_state", "_static", "_trace")
    _MUTABLE: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
        if "_MUTABLE" in vars(cls):
            snapshot.CLASSES[f"jax.{cls._MUTABLE._saved_as}"] = cls

    def _flatten(self) -> tuple[tuple[Array, ...], _Static]:
        static = self._static
        traced = self._trace is not None or (static.traced and hooks.flattens_for_dispatch())
        return self._state, static if static.traced == traced else static.toggled

    @classmethod
    def _unflatten(cls: type[T], static: _Static, state: Sequence[Array]) -> T:
        if not static.traced and stamps.is_foreign(state[0], static.stamp):
            raise ValueError(
                f"these leaves are the state of a container with other dtypes, shapes or capacity than this "
                f"{cls.__name__}, or of another version of keysift; restore them into one made as theirs was, or use "
                "`keysift.save` and `keysift.load`, which keep the settings"
            )
        return cls._assemble(static, state)

    def _create(self, capacity: int, **options: Any) -> None:
        for name, value in options.items():
            if name.endswith("dtype"):
                native_dtype(as_dtype(value, name), name)
        container = self._MUTABLE(capacity, grow=False, **options)
        container._library = "jax"
        container._allocate_in(backend_on(None, owns_state=False))
        self._absorb(container)

    def _absorb(self, container: Container) -> None:
        state, shell = container._arrays(), container._over(container._backend, ())
        settings = container._signature()
        static = _Static(settings, tuple(array.shape for array in state), shell, stamps.digest(settings[0]))
        self._hold_stamped(static, state)

    def _hold_stamped(self, static: _Static, state: Sequence[Array]) -> None:
        self._hold(static, (stamps.write(state[0], static.stamp), *state[1:]))

    def _hold(self, static: _Static, state: Sequence[Array]) -> None:
        self._static, self._state = static, tuple(state)
        self._trace = get_opaque_trace_state() if isinstance(state[0], jax.core.Tracer) else None
        self._read_results: list[Array] = []

    @classmethod
    def _assemble(cls: type[T], static: _Static, state: Sequence[Array]) -> T:
        built = object.__new__(cls)
        built._hold(static, state)
        return built

    def _open(self, after: Sequence[Array] = ()) -> Any:
        if not self._is_whole():
            raise ValueError(
                f"this {type(self).__name__} is batched, or its leaves were changed; call a batch under `jax.vmap`"
            )
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self._state):
            raise TypeError(f"this {type(self).__name__} has shapes but no contents, as `jax.eval_shape` leaves it")
        state = [array if isinstance(array, jax.Array) else jax.numpy.asarray(array) for array in self._state]
        backend = backend_of(state[0], "the container", owns_state=False)
        return self._static.shell._over(backend.after(after), state)

    def _is_whole(self) -> bool:
        pairs = zip(self._state, self._static.shapes, strict=True)
        return all(getattr(leaf, "shape", None) == shape and leaf.dtype == "int32" for leaf, shape in pairs)

    def _read(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        member = getattr(self._open(), name)
        result = member(*arguments, **keywords) if callable(member) else member
        if self._trace is not None and self._trace == get_opaque_trace_state():
            result = jax.lax.optimization_barrier(result)  # Or XLA may fuse the read into a later use.
            self._read_results += jax.tree.leaves(result)
        return result

    def _write(self: T, name: str, *arguments: Any, **keywords: Any) -> tuple[T, Any]:
        container = self._open(self._read_results)
        result = getattr(container, name)(*arguments, **keywords)
        return self._assemble(self._static, container._arrays()), result

    def _snapshot(self) -> tuple[str, str, dict[str, Any], dict[str, Array]]:
        name, library, settings, contents = self._open()._snapshot()
        return f"jax.{name}", library, settings, contents

    @classmethod
    def _restore(cls: type[T], settings: dict[str, Any], contents: dict[str, Array], backend: Backend) -> T:
        if settings["grow"] or settings.get("frozen") or not contents or backend.library != "jax":
            raise ValueError("an immutable container must be a fixed JAX one, with its dtypes settled")
        restored = object.__new__(cls)
        restored._absorb(cls._MUTABLE._restore(settings, contents, backend))
        return restored

    def __copy__(self: T) -> T:
        return self._assemble(self._static, [array.copy() for array in self._state])

    def __deepcopy__(self: T, memo: dict[int, Any]) -> T:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduce(self)

    def __len__(self) -> int:
        """The number of entries. Waits for the GPU; inside `jit`, use `size`."""
        return int(self.size)

    def __repr__(self) -> str:
        leaf = self._state[0]
        if not self._is_whole() or self._trace is not None or not isinstance(leaf, jax.Array | np.ndarray):
            why = "traced or batched"
        elif in_shard_map() or (isinstance(leaf, jax.Array) and (leaf.is_deleted() or len(leaf.devices()) > 1)):
            why = "donated or on several devices"
        else:
            with looking_at_once():
                return f"jax.{self._open()!r}"
        return f"jax.{type(self).__name__}(capacity={self.capacity}, {why})"

    @property
    def size(self) -> Array:
        """The number of entries, as a 0-d array. Does not wait for the GPU."""
        return self._read("size")

    @property
    def overflowed(self) -> Array:
        """Whether an entry did not fit since `clear`, as a 0-d array. Does not wait for the GPU."""
        return self._read("overflowed")

    @property
    def capacity(self) -> int:
        """The most entries that it holds."""
        return self._static.shell._capacity

    @property
    def device(self) -> Any:
        """Where the entries live."""
        return self._open().device

    @property
    def nbytes(self) -> int:
        """The memory that the container holds."""
        return sum(array.size * array.dtype.itemsize for array in self._state)

    def clear(self: T) -> T:
        """An empty container of the same kind. Does not wait for the GPU."""
        cleared = self._write("clear")[0]
        cleared._hold_stamped(self._static, cleared._state)
        return cleared

    def to(self: T, device: Any) -> T:
        """A copy on a device. Waits for the GPU.

        Use this and not `jax.device_put` between the CPU and a GPU, whose kernels lay out the state differently.
        """
        backend = backend_on(device)
        *_, settings, contents = self._snapshot()
        return self._restore(
            settings, {name: backend.asarray(array, name) for name, array in contents.items()}, backend
        )
