"""The batching rule: a call on each element of a batch, as `vmap` asks for it, becomes one call.

An operation whose rows are independent folds the batch into them. Any other becomes its `batched` twin, whose arrays
have one more leading axis, and which does to each element exactly what the operation does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keysift.core.operation import Buffer, Folded, Operation, Spec

MAX_REPEATED_BYTES = 4096
"""Folding copies a shared input for each element. Elements that would need more than this are not folded."""


class BatchOptions(NamedTuple):
    operation: str
    options: Any
    size: int
    mapped: tuple[bool, ...]
    """Says which inputs have the batch's axis. All elements share the others."""


def elements(arrays: Sequence[Any], mapped: Sequence[bool]) -> tuple[Spec | None, ...]:
    """Returns one element's specs, for as many of the arrays as `mapped` describes."""
    pairs = zip(arrays[: len(mapped)], mapped, strict=True)
    return tuple(array and Spec(tuple(array.shape[moves:]), array.dtype) for array, moves in pairs)


class CallSpec(NamedTuple):
    """An operation on inputs of these specs, the first `updated` of which it changes in place."""

    operation: Operation
    options: Any
    inputs: tuple[Spec | None, ...]
    updated: int = 0

    @property
    def outputs(self) -> Sequence[Spec | None]:
        return self.operation.results(self.options, *self.inputs)


def _results(batch: BatchOptions, *inputs: Spec | None) -> list[Spec | None]:
    outputs = Operation.named[batch.operation].results(batch.options, *elements(inputs, batch.mapped))
    return [spec and Spec((batch.size, *spec.shape), spec.dtype) for spec in outputs]


@functools.cache
def batched(operation: Operation) -> Operation:
    cpu, cuda = f"{__name__}:run_each", "keysift.cuda.batching:plan_batch"
    return Operation(f"batched_{operation.name}", _results, cpu=cpu, cuda=cuda, scalars=operation.scalars)


def run_each(batch: BatchOptions, *arguments: Any) -> None:
    """Runs a batch on the CPU."""
    operation = Operation.named[batch.operation]
    count = len(arguments) - operation.scalars
    mapped = (*batch.mapped, *[True] * (count - len(batch.mapped)))
    specs = elements(arguments, mapped)
    buffers = [spec and Buffer(array.address, spec) for array, spec in zip(arguments, specs, strict=False)]
    moving = [(one, one.size * one.dtype.size) for one, moves in zip(buffers, mapped, strict=True) if one and moves]
    for _ in range(batch.size):
        operation.cpu(batch.options, *buffers, *arguments[count:])
        for buffer, stride in moving:
            buffer.address += stride


def add_axis(
    call: CallSpec, size: int, arrays: Sequence[Any], mapped: Sequence[bool], broadcast: Callable[..., Any]
) -> tuple[CallSpec, list[Any]]:
    """Returns one call, and its arrays, that makes `call` on `size` elements.

    The `mapped` arrays have the batch's axis first. Each result holds the elements' results in order, but may need a
    new shape. An array may have more axes than its spec, at the end, which then make up one number.
    """
    operation, options, inputs, updated = call
    specs, arrays = list(inputs), list(arrays)

    def expand(at: int, shape: tuple[int, ...], axes: tuple[int, ...] | None = None) -> None:
        """Broadcasts each element's input to `shape`. The batch's axes then become `axes`."""
        array, (given, dtype) = arrays[at], specs[at]  # type: ignore[misc]
        tail = tuple(array.shape[mapped[at] + len(given) :])
        array = array.reshape((size if mapped[at] else 1, *[1] * (len(shape) - len(given)), *given, *tail))
        final = (size, *shape) if axes is None else (*axes, *shape[1:])
        arrays[at], specs[at] = broadcast(array, (size, *shape, *tail)).reshape((*final, *tail)), Spec(final, dtype)

    if isinstance(options, BatchOptions):  # A batch of batches is one longer batch.
        moves = tuple(inner or outer for inner, outer in zip(options.mapped, mapped, strict=True))
        for at, element in enumerate(elements(inputs, options.mapped)):
            if element and moves[at]:
                expand(at, (options.size, *element.shape), (size * options.size,))
        options = options._replace(size=size * options.size, mapped=moves)
    elif folded := _fold(call, mapped):
        options = folded.options
        for at, shape in enumerate(folded.shapes):
            if shape is not None:
                expand(at, shape)
    else:
        moves = tuple(is_mapped or at < updated for at, is_mapped in enumerate(mapped))
        for at, spec in enumerate(inputs):
            if spec and moves[at]:
                expand(at, spec.shape)
        operation, options = batched(operation), BatchOptions(operation.name, options, size, moves)
    return CallSpec(operation, options, tuple(specs), updated), arrays


def _fold(call: CallSpec, mapped: Sequence[bool]) -> Folded | None:
    fold = call.operation.fold
    if fold is None or call.updated or (folded := fold(call.options, *call.inputs)) is None:
        return None
    shapes = [None if at in folded.shareable and not mapped[at] else shape for at, shape in enumerate(folded.shapes)]
    repeated = 0
    for spec, shape, is_mapped in zip(call.inputs, shapes, mapped, strict=True):
        if is_mapped and shape is None:
            return None
        if spec and shape is not None and not (is_mapped and shape == spec.shape):
            repeated += Spec(shape, spec.dtype).nbytes
    return Folded(folded.options, shapes) if repeated <= MAX_REPEATED_BYTES else None
