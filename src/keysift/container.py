"""What HashMap, Indexer and PriorityQueue share: a backend, a lock, and copies through their logical contents."""

from __future__ import annotations

import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, cast

from keysift.backends import (
    Array,
    Backend,
    as_count,
    as_flag,
    backend_of,
    backend_on,
    is_compiling,
    trace_method,
    untraced,
)
from keysift.backends.library import LIBRARIES
from keysift.backends.registry import eagerly, implied_library
from keysift.core.interrupts import enter, leave
from keysift.core.operation import Spec
from keysift.storage import pickles, snapshot

C = TypeVar("C", bound="Container")
Method = TypeVar("Method", bound=Callable[..., Any])


def traceable(
    results: Callable[..., list[Spec]] | None = None,
    assemble: Callable[[Any, list[Array]], Any] | None = None,
    inline: Callable[..., bool] | None = None,
) -> Callable[[Method], Method]:
    """Marks a method as `locked` does, and declares how a compiler can put it in a graph.

    Args:
        results: Takes the method's arguments, `self` first, and returns the specs of its result's arrays, in order.
        assemble: Takes the container and those arrays, and returns the result. The default is a tuple, one, or `None`.
        inline: Takes the method's arguments, and says whether the compiler can follow the method's own code.
    """

    def decorate(method: Method) -> Method:
        name = method.__name__

        @functools.wraps(method)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            # A small call is short enough for a named `self`, or a `with`, to show in its time.
            self: Container = arguments[0]
            if is_compiling():
                if inline is not None and inline(*arguments, **keywords):
                    return method(*arguments, **keywords)
                return trace_method(self, name, guarded, results, assemble, arguments[1:], keywords)
            lock, token = self._lock, enter()
            lock.acquire()
            try:
                backend = self._backend
                if backend is None or backend.stages_calls:
                    if not self._borrowed:  # Only a state that `keysift.jax` has lent may be traced.
                        with eagerly(type(self).__name__, (*arguments[1:], *keywords.values())):
                            return method(*arguments, **keywords)
                elif backend.on_gpu:
                    self._stream = backend.wait_stream(self._stream, self._arrays)
                return method(*arguments, **keywords)
            finally:
                lock.release()
                leave(token)

        return cast(Method, guarded)

    return decorate


def locked(method: Method) -> Method:
    """Marks a method that uses the state. Callers take turns, and so do their streams, signal handlers and forks.

    A read needs this as much as a write, since a handler may write. A compiler breaks its graph at such a method.
    """
    return traceable()(method)


class Container(ABC):
    _saved_as: ClassVar[str]
    """The name by which files and pickles know the class."""
    _borrowed = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__init__ = untraced(cls.__init__)  # type: ignore[method-assign]
        if "_saved_as" in vars(cls):
            snapshot.CLASSES[cls._saved_as] = cls

    def __init__(self, capacity: int | None, grow: bool, device: Any, *dtypes: Any) -> None:
        """`dtypes` are the constructor's arguments as given: a PyTorch one settles the library."""
        self._grow = as_flag(grow, "grow")
        if capacity is None and not self._grow:
            raise ValueError("grow=False needs a capacity, got None")
        self._capacity = 0 if capacity is None else as_count(capacity, "capacity")
        self._lock = threading.RLock()
        self._stream: Any = None
        self._library = implied_library(device, *dtypes)
        self._device = device
        self._backend: Backend | None = None
        self._handle: Array | None = None
        self._register()
        if self._library and device is not None:
            self._settle(backend_on(self._library, device))

    # For subclasses

    def _backend_for(self, value: Any, name: str) -> Backend:
        """Returns the container's backend; or, while that is open, the one that a write of `value` would settle."""
        if self._backend is not None:
            return self._backend
        given = backend_of(value, name)
        if self._device is None and self._library in (None, given.library):
            return given
        return backend_on(self._library or given.library, "cpu")

    def _settle(self, backend: Backend) -> None:
        """Fixes the container's backend. Call it once nothing in a first write can fail any more."""
        self._backend, self._library = backend, backend.library
        self._stream = backend.wait_stream(self._stream, tuple)
        self._register()

    def _register(self) -> None:
        if self._library and self._handle is None:
            self._handle = LIBRARIES[self._library].new_handle(self)
            if LIBRARIES[self._library].pickles_arrays:
                pickles.send_as_bytes(type(self))

    def _refuse_capture(self) -> None:
        """Raises if a write that may grow is being captured in a CUDA graph."""
        if self._grow and self._backend is not None and self._backend.is_capturing():
            raise RuntimeError(f"a write to a growing {type(self).__name__} cannot be captured; pass grow=False")

    @abstractmethod
    def _has_dtypes(self) -> bool:
        """Returns whether the dtypes that the rules of `traceable` read are settled."""

    @abstractmethod
    def _arrays(self) -> Sequence[Array]:
        """Returns every array of the state."""

    def _allocate_in(self, backend: Backend) -> None:
        """Makes the state now, for `keysift.jax`. The dtypes and shapes are settled; values left open are none."""
        raise NotImplementedError

    def _rebind(self, backend: Backend, state: list[Array]) -> None:
        """Adopts another state of the same shapes, for `keysift.jax`, and leaves the old one's holder as it is."""
        raise NotImplementedError

    def _signature(self) -> tuple[Any, ...]:
        """Returns a hashable value that is equal for containers that can use each other's state."""
        raise NotImplementedError

    @abstractmethod
    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Returns the settings, and the logical contents as new arrays. Neither may depend on the layout or the device.

        A setting is `None`, a bool, an int, a string, a `DType`, a `Structure`, or a tuple of those.
        """

    @classmethod
    @abstractmethod
    def _restore(cls: type[C], settings: dict[str, Any], contents: dict[str, Array], backend: Backend | None) -> C:
        """Undoes `_export`, given arrays in `backend`. Raises `ValueError` if they are inconsistent."""

    # For users

    @property
    @abstractmethod
    def size(self) -> Array:
        """The number of entries, as a new 0-d array. Does not wait for the GPU."""

    def __len__(self) -> int:
        """The number of entries. Waits for the GPU."""
        return int(self.size)

    @property
    def device(self) -> Any:
        """Where the entries live; `None` until the constructor or the first write settles it."""
        return self._device if self._backend is None else self._backend.device

    @property
    def nbytes(self) -> int:
        """The memory that the container holds."""
        arrays = self._current_arrays() if self._grow else self._arrays()  # A compiler can follow only the latter.
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @locked
    def _current_arrays(self) -> Sequence[Array]:
        return self._arrays()

    @locked
    def to(self: C, device: Any) -> C:
        """A copy on a device. Waits for the GPU.

        A NumPy container that moves to a GPU becomes a PyTorch one, unless `device` is a `cupy.cuda.Device` or a
        `jax.Device`. A CuPy container that moves to the CPU becomes a NumPy one.
        """
        library = self._backend.library if self._backend else self._library or implied_library(device)
        return self._copy(backend_on(library, device) if library else None, device)

    # Copies

    @locked
    def _copy(self: C, backend: Backend | None, device: Any) -> C:
        settings, contents = self._export()
        moved = {name: backend.asarray(array, name) for name, array in contents.items()} if backend else {}
        copy = self._restore(settings, moved, backend)
        copy._library, copy._device = backend.library if backend else self._library, device
        return copy

    def _over(self: C, backend: Any, state: Sequence[Array]) -> C:
        """Returns a twin that works on a state lent to it."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _backend=backend, _borrowed=True, _lock=threading.RLock())
        twin._rebind(backend, list(state))
        return twin

    @locked
    def _snapshot(self) -> tuple[str, str | None, dict[str, Any], dict[str, Array]]:
        """Returns what `storage` saves: the class's saved name, the library, and what `_export` gives."""
        return self._saved_as, self._backend.library if self._backend else self._library, *self._export()

    def __copy__(self: C) -> C:
        return self._copy(self._backend, self._device)

    def __deepcopy__(self: C, memo: dict[int, Any]) -> C:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduce(self)
