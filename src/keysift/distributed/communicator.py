"""The collectives that the sharded containers use, and how one rank's error reaches the others."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from keysift.errors import FormatError, FrozenError

_RELAYED = (FormatError, FrozenError, TypeError, ValueError, FileNotFoundError, OSError, MemoryError)


@dataclasses.dataclass
class Step:
    """A rank sets these as it prepares; once the ranks have agreed, `incoming` is set and `flag` is theirs."""

    outgoing: Any
    """How many entries this rank has for each rank: a list; or a tensor, which the agreement turns into one."""
    incoming: list[int] = dataclasses.field(default_factory=list)
    flag: bool = False
    """True on all ranks if it was true on one."""
    on_gpu: bool | None = None
    """Whether the rows that this rank will exchange are on a GPU; `None` keeps the last step's backend."""


class Communicator:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group first, in a job started with torchrun")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank belongs to, or None; got {group!r}")
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._has_nccl, self._has_cpu = backends.get("cuda") == "nccl", "cpu" in backends
        self._rows_by_nccl = not self._has_cpu
        """The ranks agree on this, since a collective on one backend never meets one on another."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Communicator:
        return self

    def default_device(self) -> torch.device | None:
        """A group that has only NCCL implies this rank's GPU."""
        return None if self._has_cpu else torch.device("cuda", torch.cuda.current_device())

    @contextlib.contextmanager
    def step(self, call: str) -> Iterator[Step]:
        """Runs local work that may raise, and then one collective, after which either all ranks go on or all raise.

        `call` says what must be the same on all ranks.
        """
        step, failure = Step([0] * self.size), None
        try:
            yield step
        except Exception as error:
            failure = error
        # The header's backend depends on the group alone: a rank that failed may not know where its rows would be.
        # Under NCCL alone, counts that are on a GPU stay there until the one wait for the whole header.
        counts = torch.as_tensor(step.outgoing)[:, None]
        wire = "cpu" if self._has_cpu else self._wire(counts)
        counts = counts.to(wire)
        fields = [step.flag, failure is not None, zlib.crc32(call.encode()), step.on_gpu is True, step.on_gpu is False]
        header = torch.cat([counts, torch.tensor([fields] * self.size, device="cpu").to(wire, non_blocking=True)], 1)
        both = torch.cat([counts, self._exchange(header, [1] * self.size, [1] * self.size, wire)], 1)
        outgoing, incoming, flags, failures, names, on_gpu, on_cpu = zip(*both.tolist(), strict=True)
        if any(failures) or len(set(names)) > 1:
            self._raise_together(call, failure)
        step.outgoing, step.incoming, step.flag = list(outgoing), list(incoming), any(flags)
        if self._has_nccl and self._has_cpu and any(on_gpu + on_cpu):
            self._rows_by_nccl = all(on_gpu)

    def _raise_together(self, call: str, failure: Exception | None) -> None:
        kind = next((kind for kind in _RELAYED if isinstance(failure, kind)), RuntimeError)
        reports = self.gather_objects((call, failure and (kind, str(failure))))
        if failure is not None:
            raise failure
        for rank, (_, theirs) in enumerate(reports):
            if theirs:
                raise theirs[0](f"on rank {rank}: {theirs[1]}")
        raise ValueError(f"all ranks must make the same call, got {[name for name, _ in reports]} by rank")

    def exchange(self, rows: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int]) -> torch.Tensor:
        """Send consecutive rows to each rank, and return those received, in rank order."""
        return self._exchange(rows, outgoing, incoming, self._wire(rows))

    def _wire(self, rows: torch.Tensor) -> Any:
        """Returns the device from which rows are sent."""
        return "cpu" if not self._rows_by_nccl else rows.device if rows.is_cuda else "cuda"

    def _exchange(self, rows: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int], wire: Any) -> Any:
        sent = as_bytes(rows).to(wire)  # Backends lack some dtypes.
        received = sent.new_empty((sum(incoming), sent.shape[1]))
        dist.all_to_all_single(received, sent, list(incoming), list(outgoing), self.group)
        return from_bytes(received.to(rows.device), rows)

    def gather(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """Returns all ranks' rows, of which they have `counts`, in rank order."""
        copies = from_bytes(as_bytes(rows).repeat(self.size, 1), rows)
        return self.exchange(copies, [len(rows)] * self.size, counts)

    def broadcast(self, rows: torch.Tensor, count: int) -> torch.Tensor:
        """Returns rank 0's rows, of which there are `count`."""
        shared = as_bytes(rows.new_empty((count, *rows.shape[1:])) if self.rank else rows).to(self._wire(rows))
        if count:
            dist.broadcast(shared, group=self.group, group_src=0)
        return from_bytes(shared.to(rows.device), rows)

    def counts(self, call: str, count: int, on_gpu: bool | None = None) -> list[int]:
        """Returns a number from each rank."""
        with self.step(call) as step:
            step.outgoing, step.on_gpu = [count] * self.size, on_gpu
        return step.incoming

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values


def as_bytes(rows: torch.Tensor) -> torch.Tensor:
    width = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    if not len(rows):
        return rows.new_empty((0, width), dtype=torch.uint8)
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), width)


def from_bytes(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    shape = (len(rows), *like.shape[1:])
    return rows.contiguous().view(-1).view(like.dtype).view(shape) if len(rows) else like.new_empty(shape)
