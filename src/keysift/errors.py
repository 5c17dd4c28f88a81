"""The errors that keysift adds to Python's own."""

from typing import NoReturn


class FrozenError(RuntimeError):
    """A write to a frozen container. Call `unfreeze()` first."""


class FormatError(ValueError):
    """A file or pickle that is damaged, not keysift's, or from a newer release."""


def refuse_torchscript() -> NoReturn:
    """It also serves as `__prepare_scriptable__`, which `torch.jit.script` calls on each function and module."""
    raise RuntimeError(
        "TorchScript (`torch.jit.trace`, `torch.jit.script`, `torch.onnx.export(dynamo=False)`) cannot hold keysift's "
        "calls; use `torch.compile` or `torch.export`"
    )


def unsupported_release(package: str, version: str, below: str, cause: object) -> RuntimeError:
    """Returns the error for a library that has changed a private name which keysift cannot do without."""
    return RuntimeError(
        f"keysift does not work with {package} {version} ({cause}); "
        f"upgrade keysift, or run `pip install '{package}<{below}'`"
    )
