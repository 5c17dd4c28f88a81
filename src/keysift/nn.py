"""PyTorch modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from keysift import compiling  # noqa: F401 (registers the operators that exported programs call)
from keysift.arrays import as_count, as_dtype, place_of, place_on, take_mask
from keysift.arrays.place import untraced
from keysift.distributed.team import Team
from keysift.errors import refuse_torchscript
from keysift.hashing import Indexer
from keysift.selection import TopK, segment_topk

__all__ = ["IdLookup", "SegmentTopK"]


class SegmentTopK(torch.nn.Module):
    """`segment_topk` as a module. It does not wait for the GPU.

    >>> import torch
    >>> ks.nn.SegmentTopK(2)(torch.tensor([0, 3, 4]), torch.tensor([2.0, 9.0, 4.0, 7.0])).indices.tolist()
    [[1, 2], [3, -1]]
    """

    __prepare_scriptable__ = staticmethod(refuse_torchscript)

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = as_count(k, "k")

    def forward(self, row_ptr: torch.Tensor, edge_scores: torch.Tensor) -> TopK:
        return segment_topk(row_ptr, edge_scores, self.k)

    def extra_repr(self) -> str:
        return f"k={self.k}"


class IdLookup(torch.nn.Module):
    """Raw ids to the rows of an `nn.Embedding(capacity + 1, d, padding_idx=capacity)`. It does not wait for the GPU.

    Known ids always resolve. In training, unseen ids get the next free rows, where `admit` allows; in `eval()` none
    do. All others map to row `capacity`. `state_dict()` holds `keys`, `[capacity]`, and their `count`.

    With a `process_group`, training calls are collective, and wait: all ranks number the ids of all ranks alike.

    >>> import torch
    >>> lookup = ks.nn.IdLookup(100)
    >>> lookup(torch.tensor([70, 10, 70])).tolist()
    [0, 1, 0]
    >>> lookup.eval()(torch.tensor([10, 55])).tolist()
    [1, 100]
    """

    __prepare_scriptable__ = staticmethod(refuse_torchscript)

    def __init__(self, capacity: int, *, key_dtype: Any = torch.int64, process_group: Any = None) -> None:
        super().__init__()
        self.capacity = as_count(capacity, "capacity")
        self.key_dtype = getattr(torch, as_dtype(key_dtype, "key_dtype").name)
        self._team = None if process_group is None else Team(process_group)
        default = torch.get_default_device()
        # The table is no buffer, because DistributedDataParallel overwrites those.
        self._indexer = Indexer(
            self.capacity, key_dtype=self.key_dtype, device="cpu" if default.type == "meta" else default, grow=False
        )

    def forward(self, ids: torch.Tensor, admit: torch.Tensor | None = None) -> torch.Tensor:
        if self.training and self._team is not None:
            self._admit_together(self._team, ids, admit)
        elif self.training and admit is not None:
            self._indexer.insert(ids, mask=admit)
        elif self.training:
            return self._rows(self._indexer.insert(ids))
        return self._rows(self._indexer.lookup(ids))

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.where(ids < 0, self.capacity, ids)

    @untraced
    def _admit_together(self, team: Team, ids: torch.Tensor, admit: torch.Tensor | None) -> None:
        with team.step("IdLookup") as step:
            unseen = Indexer(key_dtype=self.key_dtype, device=self._indexer.device)
            place, wanted = place_on("torch", unseen.device), self._indexer.lookup(ids) < 0
            admitted = take_mask(place, admit, tuple(wanted.shape))
            unseen.insert(ids, mask=wanted if admitted is None else wanted & admitted)
            keys = unseen.keys()
            step.outgoing = [len(keys)] * team.size
        if any(step.incoming):
            self._indexer.insert(team.gather(keys, step.incoming))

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}, key_dtype={self.key_dtype}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = fn(torch.empty(0, dtype=torch.int64, device=self._indexer.device)).device
        if device != self._indexer.device:
            self._indexer = self._indexer.to(device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "keys"] = self._indexer.decode(torch.arange(self.capacity, device=self._indexer.device))
        destination[prefix + "count"] = self._indexer.size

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
            keys = self._saved_keys(*[state_dict[name] for name in names])
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{names[0]}: {error}")
            return
        self._indexer.clear()
        self._indexer.insert(keys)

    def _saved_keys(self, keys: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        """The keys in use, once they are seen to fit and to be distinct."""
        if keys.ndim != 1 or count.numel() != 1 or not 0 <= int(count) <= min(len(keys), self.capacity):
            raise ValueError(
                f"a count of {count.tolist()} and keys of shape {tuple(keys.shape)} "
                f"do not fit a capacity of {self.capacity}"
            )
        dtype = as_dtype(self.key_dtype, "key_dtype")
        keys = place_of(keys, "keys").take(keys[: int(count)], "keys", dtype).to(self._indexer.device)
        trial = Indexer(len(keys))
        trial.insert(keys)
        if len(trial) != len(keys):
            raise ValueError(f"the keys must be distinct, but {len(keys) - len(trial)} are repeats")
        return keys
