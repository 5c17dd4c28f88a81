"""CuPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from keysift.backends.library import Library

_backends: dict[int, Any] = {}


class Cupy(Library):
    name, array_class = "cupy", "ndarray"
    default_device, file_version = "cuda", 2

    def backend_of(self, value: Any, name: str) -> Any:
        if "cupy" not in sys.modules or not self.is_instance(value, "ndarray"):
            return None
        return _backends.get(value.data.device_id) or self.backend_on(value.device)

    def backend_on(self, device: Any) -> Any:
        try:
            from keysift.backends.cupy.backend import CupyBackend, ordinal_of
        except ImportError as error:
            raise RuntimeError(
                'this container holds CuPy arrays: install "keysift[cupy]", or load it with device="cpu"'
            ) from error
        ordinal = ordinal_of(device)
        return _backends.get(ordinal) or _backends.setdefault(ordinal, CupyBackend(ordinal))

    def is_implied(self, device: Any, dtypes: Sequence[Any]) -> bool:
        return isinstance(device, getattr(sys.modules.get("cupy.cuda"), "Device", ()))

    def device_name(self, device: Any) -> str:
        return f"cuda:{device.id}" if self.is_implied(device, ()) else str(device)
