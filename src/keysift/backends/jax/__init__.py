"""JAX arrays and tracers, and the handlers through which XLA runs operations."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from keysift.backends.library import Library


class Jax(Library):
    name, array_class = "jax", "Array"

    def backend_of(self, value: Any, name: str) -> Any:
        if not self.is_instance(value, "Array"):
            return None
        from keysift.backends.jax.backend import backend_of

        return backend_of(value, name)

    def backend_on(self, device: Any) -> Any:
        from keysift.backends.jax.backend import backend_on

        return backend_on(device)

    def is_implied(self, device: Any, dtypes: Sequence[Any]) -> bool:
        return self.is_instance(device, "Device")

    def device_name(self, device: Any) -> str:
        return f"{device.platform}:{device.local_hardware_id}" if hasattr(device, "platform") else str(device)

    def eagerly(self, container: str, arguments: Sequence[Any]) -> Any:
        if "jax" not in sys.modules:
            return None
        from keysift.backends.jax.backend import eagerly

        return eagerly(container, arguments)
