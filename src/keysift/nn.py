"""PyTorch modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from keysift.backends import as_count, as_dtype, as_mask, backend_of, backend_on, untraced
from keysift.backends.torch import compiling  # noqa: F401 (registers the operators that exported programs call)
from keysift.container import locked
from keysift.core.interrupts import atomic
from keysift.distributed.communicator import Communicator
from keysift.errors import refuse_torchscript
from keysift.hashing import Indexer
from keysift.selection import TopK, segment_topk

__all__ = ["IdLookup", "SegmentTopK"]


class SegmentTopK(torch.nn.Module):
    """Runs `segment_topk` as a module. It does not wait for the GPU.

    >>> import torch
    >>> ks.nn.SegmentTopK(2)(torch.tensor([0, 3, 4]), torch.tensor([2.0, 9.0, 4.0, 7.0])).indices.tolist()
    [[1, 2], [3, -1]]
    """

    __prepare_scriptable__ = staticmethod(refuse_torchscript)

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = as_count(k, "k")

    def forward(self, row_ptr: torch.Tensor, edge_scores: torch.Tensor) -> TopK[torch.Tensor]:
        return segment_topk(row_ptr, edge_scores, self.k)

    if TYPE_CHECKING:  # PyTorch types a module's call as `Any`.
        __call__ = forward

    def extra_repr(self) -> str:
        return f"k={self.k}"


class _Unloaded(torch.nn.Parameter):
    """An attribute of an `IdLookup` that was built on the meta device, as Transformers' loader needs it.

    That loader sizes only parameters and buffers, and assigns `empty_like` of those that a checkpoint lacks.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        function = torch.zeros_like if function is torch.empty_like else function
        return super().__torch_function__(function, types, arguments, keywords or {})


@locked
def _contents(indexer: Indexer) -> dict[str, torch.Tensor]:
    return {"keys": indexer.decode(torch.arange(indexer.capacity, device=indexer.device)), "count": indexer.size}


@locked
def _replace_keys(indexer: Indexer, keys: torch.Tensor) -> None:
    indexer.clear()
    indexer.insert(keys)


class IdLookup(torch.nn.Module):
    """Maps raw ids to rows of an `nn.Embedding(capacity + 1, d, padding_idx=capacity)`. It does not wait for the GPU.

    Known ids always resolve. In training, unseen ids get the next free rows, where `admit` allows; in `eval()` none
    do. All others map to row `capacity`. `state_dict()` holds the attributes `keys` and `count`. They are copies, and
    assigning both loads them.

    With a `process_group`, training calls are collective, and wait: all ranks start from rank 0's table, and number
    the ids of all ranks alike.

    >>> import torch
    >>> lookup = ks.nn.IdLookup(100)
    >>> lookup(torch.tensor([70, 10, 70])).tolist()
    [0, 1, 0]
    >>> lookup.eval()(torch.tensor([10, 55])).tolist()
    [1, 100]
    """

    __prepare_scriptable__ = staticmethod(refuse_torchscript)

    # These attributes have class defaults because older pickles lack them.
    _comm: Communicator | None = None
    _on_meta = False
    """Whether the device is still open. The table waits on the CPU meanwhile."""
    _in_step = False
    """Whether the table has changed only in collective calls since the ranks took rank 0's."""
    _assigned: tuple[str, torch.Tensor] | None = None
    """This holds one of `keys` and `count` until the other is assigned too."""

    def __init__(self, capacity: int, *, key_dtype: Any = torch.int64, process_group: Any = None) -> None:
        super().__init__()
        self.capacity = as_count(capacity, "capacity")
        self.key_dtype = getattr(torch, as_dtype(key_dtype, "key_dtype").name)
        self._comm = None if process_group is None else Communicator(process_group)
        default = torch.get_default_device()
        self._on_meta = default.type == "meta"
        # The table is no buffer, because DistributedDataParallel overwrites those.
        self._indexer = Indexer(
            self.capacity, key_dtype=self.key_dtype, device="cpu" if self._on_meta else default, grow=False
        )

    @property
    def keys(self) -> torch.Tensor:
        """The id of each row, `[capacity]`; zeros from `count` on."""
        return self._as_attribute(_contents(self._indexer)["keys"])

    @property
    def count(self) -> torch.Tensor:
        """How many rows are in use, as a 0-d tensor."""
        return self._as_attribute(self._indexer.size)

    def _as_attribute(self, tensor: torch.Tensor) -> torch.Tensor:
        return _Unloaded(tensor, requires_grad=False) if self._on_meta else tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("keys", "count"):
            super().__setattr__(name, value)
        elif not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        elif self._assigned is None or self._assigned[0] == name:
            self._assigned = name, value.detach()
        else:
            both, self._assigned = dict([self._assigned, (name, value.detach())]), None
            self._load(**both, assign=True)

    def forward(self, ids: torch.Tensor, admit: torch.Tensor | None = None) -> torch.Tensor:
        if self._assigned is not None:
            raise RuntimeError(f"only this IdLookup's {self._assigned[0]} was assigned; assign both keys and count")
        if self.training and self._comm is not None:
            self._admit_together(self._comm, ids, admit)
        elif self.training and admit is not None:
            self._indexer.insert(ids, mask=admit)
        elif self.training:
            return self._rows(self._indexer.insert(ids))
        return self._rows(self._indexer.lookup(ids))

    if TYPE_CHECKING:
        __call__ = forward

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.where(ids < 0, self.capacity, ids)

    @untraced
    @atomic
    def _admit_together(self, comm: Communicator, ids: torch.Tensor, admit: torch.Tensor | None) -> None:
        with comm.step(f"IdLookup(key_dtype={self.key_dtype})") as step:
            unseen = Indexer(key_dtype=self.key_dtype, device=self._indexer.device)
            backend, wanted = backend_on("torch", unseen.device), self._indexer.lookup(ids) < 0
            admitted = as_mask(backend, admit, tuple(wanted.shape))
            unseen.insert(ids, mask=wanted if admitted is None else wanted & admitted)
            keys = unseen.keys()
            step.outgoing, step.flag, step.on_gpu = [len(keys)] * comm.size, not self._in_step, backend.on_gpu
        if step.flag:
            self._take_first_table(comm)
            self._admit_together(comm, ids, admit)
        elif any(step.incoming):
            self._indexer.insert(comm.gather(keys, step.incoming))

    def _take_first_table(self, comm: Communicator) -> None:
        mine = self._indexer.keys()
        first = comm.broadcast(mine, comm.counts("IdLookup's table", len(mine))[0])
        with comm.step("IdLookup's capacity"):
            if len(first) > self.capacity:
                raise ValueError(f"rank 0 has {len(first)} ids, which do not fit a capacity of {self.capacity}")
        if comm.rank:
            _replace_keys(self._indexer, first)
        self._in_step = True

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}, key_dtype={self.key_dtype}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=torch.int64, device=self._indexer.device)
        if (moved := fn(probe)) is not probe:
            self._move(moved.device)
        return super()._apply(fn, recurse)

    @atomic
    def _move(self, device: torch.device) -> None:
        if device.type != "meta" and device != self._indexer.device:
            self._indexer = self._indexer.to(device)
        self._on_meta = device.type == "meta"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in _contents(self._indexer).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        names = [prefix + "keys", prefix + "count"]
        unexpected_keys += [name for name in state_dict if name.startswith(prefix) and name not in names]
        if missing := [name for name in names if name not in state_dict]:
            missing_keys += missing
            return
        try:
            keys, count = (state_dict[name] for name in names)
            self._load(keys, count, assign=local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{names[0]}: {error}")

    @atomic
    def _load(self, keys: torch.Tensor, count: torch.Tensor, assign: bool) -> None:
        """With `assign`, a module on the meta device moves to that of `keys`, as its parameters would."""
        used = self._saved_keys(keys, count)
        if assign and self._on_meta:
            self._move(keys.device)
        _replace_keys(self._indexer, used)
        self._in_step, self._assigned = False, None

    def _saved_keys(self, keys: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        """Returns the keys in use, after checking that they fit and are distinct."""
        if keys.ndim != 1 or count.numel() != 1 or not 0 <= int(count) <= min(len(keys), self.capacity):
            raise ValueError(
                f"a count of {count.tolist()} and keys of shape {tuple(keys.shape)} "
                f"do not fit a capacity of {self.capacity}"
            )
        dtype = as_dtype(self.key_dtype, "key_dtype")
        keys = backend_of(keys, "keys").asarray(keys[: int(count)], "keys", dtype).to(self._indexer.device)
        trial = Indexer(len(keys))
        trial.insert(keys)
        if len(trial) != len(keys):
            raise ValueError(f"the keys must be distinct, but {len(keys) - len(trial)} are repeats")
        return keys
