"""The operations on a queue. The first two inputs of each are its state: the header and the storage."""

from __future__ import annotations

from typing import Any, NamedTuple

from keysift.core.dtypes import BOOL
from keysift.core.operation import Operation, Spec
from keysift.queueing.geometry import Form


class PopOptions(NamedTuple):
    form: Form
    n: int
    removes: bool
    """A peek is a pop that removes nothing."""
    has_limit: bool = False
    """Whether the scalar holds the bits of a limit."""


class AdoptOptions(NamedTuple):
    new: Form
    old: Form


def _no_results(options: Any, *inputs: Spec | None) -> list[Spec]:
    return []


def _popped(options: PopOptions, header: Spec, storage: Spec, limit: Spec | None) -> list[Spec]:
    form, n = options.form, options.n
    if limit is not None and limit.shape:
        raise ValueError(f"limit must be a number or a 0-d array, got shape {limit.shape}")
    return [Spec((n,), BOOL), *(Spec((n, *shape), dtype) for shape, dtype in form.fields)]


def _operation(name: str, results: Any = _no_results, scalars: int = 0) -> Operation:
    cpu, cuda = f"keysift.queueing.cpu.launchers:{name}", f"keysift.queueing.cuda.plans:plan_{name}"
    return Operation(f"queue_{name}", results, cpu=cpu, cuda=cuda, scalars=scalars)


PUSH = _operation("push")
POP = _operation("pop", _popped, scalars=1)
RESET = _operation("reset")
ADOPT = _operation("adopt")
"""Makes a larger queue hold the entries of the one whose state follows its own."""
