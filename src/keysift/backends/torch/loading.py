"""Lets a default `torch.load` rebuild containers, without importing PyTorch."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any


class _AfterTorchImport:
    """Allows a function when PyTorch has been imported, and then leaves `sys.meta_path`."""

    def __init__(self, function: Any) -> None:
        self.function, self.searching = function, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_allow(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                allow_in_torch_load(self.function)

        spec.loader.exec_module = execute_and_allow
        return spec


def allow_in_torch_load(function: Any) -> None:
    """`torch.load` calls only functions on its list. This puts one there now, or once PyTorch is imported."""
    if hasattr(sys.modules.get("torch"), "serialization"):
        sys.modules["torch"].serialization.add_safe_globals([function])
    else:
        sys.meta_path.insert(0, _AfterTorchImport(function))
