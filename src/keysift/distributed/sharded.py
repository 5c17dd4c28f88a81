"""What the sharded containers share: a plain map of the keys that this rank owns, and lookups in it from afar."""

from __future__ import annotations

import math
import uuid
from typing import Any, TypeVar

import torch
from torch import Tensor

from keysift.backends import Array, Backend, as_count, as_flag, backend_on, untraced
from keysift.core.dtypes import BOOL, INT64
from keysift.core.interrupts import atomic
from keysift.distributed.communicator import Communicator, Step, as_bytes, from_bytes
from keysift.distributed.routing import Route
from keysift.hashing import HashMap, arguments
from keysift.hashing.ops import batch_shape
from keysift.storage import disk, folders

S = TypeVar("S", bound="Sharded")
_SLACK = 1.1
"""Room for a rank's share of keys to be above the mean."""


class Sharded:
    _saved_as = "HashMap"
    """The plain container that a checkpoint is loaded as."""

    def __init__(self, group: Any, capacity: int | None, grow: bool, device: Any, **options: Any) -> None:
        self._comm = Communicator(group)
        with self._comm.step(type(self).__name__):
            if not as_flag(grow, "grow"):
                raise ValueError("grow must be True: a sharded container always grows")
            self._share = 0 if capacity is None else self._share_of(as_count(capacity, "capacity"))
            device = self._comm.default_device() if device is None else device
            self._device = device if device is None else backend_on("torch", device).device
            # This one checks the options and keeps them, until the first write settles the rest.
            self._local = HashMap(**options)
        self._settled = False
        if len(set(layouts := self._comm.gather_objects(str(self._layout())))) > 1:
            raise ValueError(f"all ranks must give the same dtypes and shapes, got {layouts} by rank")

    # For subclasses

    def _layout(self, table: HashMap | None = None) -> dict[str, Any]:
        table = self._local if table is None else table
        names = "key_dtype", "key_shape", "value_dtype", "value_shape"
        return dict(zip(names, (table._key, table._key_shape, table._value, table._value_shape), strict=True))

    def _backend_for(self, keys: Any = None) -> Backend:
        """Never raises, so that it may run outside a step."""
        on_gpu = isinstance(keys, torch.Tensor) and keys.is_cuda
        return backend_on("torch", self._device or (keys.device if on_gpu else "cpu"))

    def _agree_on_layout(self, keys: Any, values: Any) -> dict[str, Any] | None:
        """Returns the dtypes and shapes of a write; if still open, those of the first rank whose batch has any."""
        if self._settled:
            return self._layout()
        with self._comm.step("first write"):
            trial = HashMap(**self._layout(), device=self._backend_for(keys).device)
            trial.insert(keys, values)
        offers = self._comm.gather_objects(self._layout(trial))
        return next((offer for offer in offers if None not in offer.values()), None)

    def _settle(self, layout: dict[str, Any], backend: Backend) -> None:
        if not self._settled:
            self._local = HashMap(self._share, **layout, device=backend.device)
            self._device, self._settled = backend.device, True

    def _route(self, step: Step, backend: Backend, keys: Array, mask: Array | None = None) -> Route:
        return Route(self._comm, step, backend, keys, self._local._key_shape, mask)

    @untraced
    def _find(self, call: str, keys: Any, default: Any = None, need_found: bool = False) -> tuple[Array, Array | None]:
        """Values, and whether each key was found where that is needed, in three collectives."""
        local, backend = self._local, self._backend_for(keys)
        with self._comm.step(call) as step:
            if not self._settled:
                empty = HashMap(**self._layout(), device=backend.device)
                values, found = empty.find(keys)
                return empty.get(keys, default) if call == "get" else values, found
            assert local._key and local._value
            keys, fits = arguments.take_queries(backend, keys, local._key, local._key_shape)
            route, batch = self._route(step, backend, keys, fits), batch_shape(keys.shape, local._key_shape)
            shape = (*batch, *(local._value_shape or ()))
            if default is not None:
                default = backend.detach(backend.asarray(default, "default", local._value))
                if default.ndim and default.shape not in (shape, local._value_shape):
                    raise ValueError(f"default must be a scalar, one value, or of shape {shape}; got {default.shape}")
            step.flag = need_found or default is not None

        def answers(table: HashMap, keys: Array) -> Tensor:
            return torch.cat(list(map(as_bytes, table.find(keys))), 1) if step.flag else table.get(keys)

        missing = None
        if fits is not None:
            any_key = backend.full((1, *local._key_shape), 0, local._key)
            missing = answers(HashMap(**self._layout(), device=backend.device), any_key)
        rows = route.answer(answers(local, route.send_keys()), missing)
        if not step.flag:
            return rows.reshape(shape), None
        values = from_bytes(rows[:, :-1].clone(), backend.empty((0, *shape[len(batch) :]), local._value)).reshape(shape)
        found = (rows[:, -1] != 0).reshape(batch)
        if default is not None:
            values = backend.where(found.reshape((*batch, *[1] * (len(shape) - len(batch)))), values, default)
        return values, found

    def _gather_items(self, call: str) -> tuple[Array, Array]:
        """Return all ranks' keys and values, in no particular order."""
        local = self._local if self._settled else HashMap(**self._layout(), device=self._backend_for().device)
        keys, values = local.items()
        counts = self._comm.counts(call, len(keys), keys.is_cuda)
        return self._comm.gather(keys, counts), self._comm.gather(values, counts)

    def _share_of(self, count: int) -> int:
        return count if self._comm.size == 1 else math.ceil(_SLACK * count / self._comm.size)

    def _tables(self) -> list[HashMap]:
        return [self._local]

    @untraced
    @atomic
    def _on_every_table(self, call: str, *arguments: Any) -> None:
        with self._comm.step(call):
            pass
        for table in self._tables():
            getattr(table, call)(*arguments)

    def _save_shards(self, path: Any) -> None:
        comm = self._comm
        stamp = comm.gather_objects(uuid.uuid4().hex[:12])[0]
        with comm.step("save"):
            folder = disk.as_path(path)
            pieces = folders.write_pieces(folder, f"{stamp}-{comm.rank}", self._local)
        everyones = [piece for pieces in comm.gather_objects(pieces) for piece in pieces]
        with comm.step("commit"):
            if comm.rank == 0:
                folders.commit(folder, folders.Manifest(self._saved_as, self._layout(), self.frozen, everyones))

    # For users

    def __len__(self) -> int:
        """The entries on all ranks. Collective."""
        return sum(self._comm.counts("len", len(self._local)))

    @property
    def size(self) -> Tensor:
        """`len`, as a 0-d tensor. Collective."""
        return self._backend_for().full((), len(self), INT64)

    @property
    def overflowed(self) -> Tensor:
        """False, as a 0-d tensor: a sharded container always grows. Does not wait."""
        return self._backend_for().full((), False, BOOL)

    @property
    def capacity(self) -> int:
        """The room on all ranks. Collective."""
        return sum(self._comm.counts("capacity", max(self._share, self._local.capacity)))

    @property
    def nbytes(self) -> int:
        """The memory held on all ranks. Collective."""
        return sum(self._comm.counts("nbytes", sum(table.nbytes for table in self._tables())))

    @property
    def device(self) -> Any:
        """Where this rank's entries live; `None` until that is settled. Does not wait."""
        return self._device

    @property
    def frozen(self) -> bool:
        """Whether `freeze` is in force. Does not wait."""
        return self._local.frozen

    @untraced
    @atomic
    def reserve(self, n: int) -> None:
        """Make room for `n` entries in all. Collective."""
        with self._comm.step("reserve"):
            share = self._share_of(as_count(n, "n"))
            for table in self._tables():
                table.reserve(share)
        self._share = max(self._share, share)

    def clear(self) -> None:
        """Remove all entries. Collective."""
        self._on_every_table("clear")

    def freeze(self) -> None:
        """Repack the table for reading; a write then raises `FrozenError`. Collective."""
        self._on_every_table("freeze")

    def unfreeze(self) -> None:
        """Allow writes again. Collective."""
        self._on_every_table("unfreeze")

    def to(self: S, device: Any) -> S:
        """A copy with this rank's entries on a device. Collective."""
        with self._comm.step("to"):
            moved = self._moved(backend_on("torch", device).device)
        return moved

    def _moved(self: S, device: torch.device | None) -> S:
        moved = object.__new__(type(self))
        moved.__dict__.update(self.__dict__, _device=device, _local=self._local.to(device or "cpu"))
        return moved

    def __copy__(self: S) -> S:
        return self._moved(self._device)

    def __deepcopy__(self: S, memo: dict[int, Any]) -> S:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise TypeError(f"one rank holds only part of a {type(self).__name__}; save it with keysift.save on all ranks")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank {self._comm.rank} of {self._comm.size} holds {self._local!r})"
