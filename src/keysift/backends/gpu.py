"""What the backends that launch CUDA kernels themselves share: the plan cache, green contexts and stream order."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keysift.backends.base import Array, Backend
from keysift.core.dtypes import UINT8
from keysift.core.operation import Spec
from keysift.cuda.driver import get_gpu
from keysift.cuda.plan import Launch, Plan
from keysift.cuda.recording import replayer
from keysift.cuda.streams import Partition, Streams

_MAX_PREPARED = 4096

Prepared = tuple[Callable[..., None], list[Any], Any, bool]
"""Holds `launch(stream, workspace, *addresses, *scalars)`, the `_allocation` of each output and of the workspace, and
whether a stream that has only part of the GPU needs a plan of its own. A plain tuple unpacks faster than a named one.
"""


class _Turn(NamedTuple):
    """Says which streams used a container last."""

    settled: int | None
    """The raw stream on which the next call has nothing to wait for."""
    eager: Any
    """The stream of the last call outside a capture."""
    latest: Any


class GpuBackend(Backend):
    """A subclass writes `run` and `wait_stream` around its library's quickest calls, and leaves the rest to this.

    `run` looks in `_prepared` under a key of the operation, its options and the inputs' dtypes and shapes.
    """

    on_gpu = True

    def _open_gpu(self, ordinal: int) -> None:
        self._gpu = get_gpu(ordinal)
        self._streams = Streams(self._gpu)
        self._prepared: dict[tuple[Any, ...], Prepared] = {}

    @abstractmethod
    def _allocation(self, spec: Spec) -> tuple[Any, ...]:
        """Returns the arguments with which `run` allocates such an array."""

    @abstractmethod
    def _raw_stream(self, stream: Any) -> int:
        """Returns the driver's handle of one of the library's streams."""

    @abstractmethod
    def _wait(self, stream: Any, earlier: Any, arrays: Sequence[Array]) -> None:
        """Makes `stream` wait for `earlier`, and tells the allocator that `arrays` are now in use on `stream`."""

    def _prepare(self, key: list[Any], inputs: Sequence[Array | None], limit: int | None) -> Prepared:
        """Plans a call and caches it. `limit` is the multiprocessors of a green context, and then ends the key."""
        operation, options = key[:2]
        specs = [None if array is None else self.spec(array) for array in inputs]
        plan = Plan(self._gpu if limit is None else Partition(self._gpu, limit), operation, options, *specs)
        outputs = [spec and self._allocation(spec) for spec in plan.outputs]
        workspace = self._allocation(Spec((plan.workspace,), UINT8)) if plan.workspace else None
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        needs_all = any(isinstance(step, Launch) and (step.cooperative or step.cluster > 1) for step in plan.steps)
        prepared = self._prepared[tuple(key)] = replayer(plan, self._gpu), outputs, workspace, needs_all
        return prepared

    def _change_stream(self, previous: Any, stream: Any, state: Callable[[], Sequence[Array]]) -> _Turn:
        """Does the work of `wait_stream` when `previous[0]` is not the raw form of the current `stream`."""
        _, eager, latest = previous or (None, None, None)
        raw = self._raw_stream(stream)
        if self.is_capturing():
            # A capture may wait only for its own streams. Whoever replays the graph orders it after other work.
            if latest is not None and self._raw_stream(latest) != raw:
                capture = self._streams.capture_of(self._raw_stream(latest))
                if capture is not None and capture == self._streams.capture_of(raw):
                    self._wait(stream, latest, ())
            return _Turn(None, eager, stream)
        if eager is not None and self._raw_stream(eager) != raw:
            self._wait(stream, eager, state())
        return _Turn(raw, stream, stream)
