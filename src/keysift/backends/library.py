"""How an array library makes itself known to keysift."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from keysift.core.dtypes import DType

LIBRARIES: dict[str, Library] = {}
"""Every library, by the name of its package. Saved files hold these names."""
OPTIONAL: list[Library] = []
"""The libraries other than NumPy, which takes whatever they do not. The last to register is asked first."""


class Library(ABC):
    """Finds the `Backend`s of one array library. A subclass registers itself.

    `import keysift` defines the subclass, so it may import its library only in methods that are sure to need it.
    """

    name: str
    array_class: str
    """The name of the arrays' class in the library's package."""
    pickles_arrays = False
    """Whether a container's pickle holds the library's own arrays, and not the bytes of a file."""
    default_device = "cpu"
    """Where a file that the library saved is loaded. One that is not `"cpu"` gives way to NumPy on the CPU."""
    file_version = 1
    """The first format of files that knows the library."""

    def __init_subclass__(cls) -> None:
        library = LIBRARIES[cls.name] = cls()
        if cls.name != "numpy":
            OPTIONAL.insert(0, library)

    def is_instance(self, value: Any, class_name: str) -> bool:
        """Tests for one of the library's classes, without importing the library."""
        return isinstance(value, getattr(sys.modules.get(self.name), class_name, ()))

    @abstractmethod
    def backend_of(self, value: Any, name: str) -> Any:
        """Returns the `Backend` of the argument called `name`, or `None` if it is not this library's."""

    @abstractmethod
    def backend_on(self, device: Any) -> Any:
        """Returns the `Backend` for a `device=` argument."""

    def is_implied(self, device: Any, dtypes: Sequence[Any]) -> bool:
        """Returns whether a constructor's device or dtypes are objects that only this library has."""
        return False

    def device_name(self, device: Any) -> str:
        """Returns a string such as `"cuda:1"`, which `backend_on` takes."""
        return str(device)

    def own_dtype(self, name: Any) -> DType | None:
        """Returns the opaque dtype that a file names, or `None` if the library uses NumPy's dtypes."""
        return None

    def new_handle(self, container: Any) -> Any:
        """Returns the array by which compiled graphs find a mutable container, if they can hold its calls."""
        return None

    def eagerly(self, container: str, arguments: Sequence[Any]) -> AbstractContextManager[Any] | None:
        """Returns a context in which a mutable container's call runs at once, if the library might stage it."""
        return None
