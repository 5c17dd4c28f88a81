"""A module whose state is in indexers: how that follows `.to()`, and how it is saved and loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from keysift.core.interrupts import atomic
from keysift.hashing import Indexer
from keysift.nn.contents import KEYS, USAGE, Contents, as_tensor, as_tensors, checked, names_of, replace


class _Unloaded(torch.nn.Parameter):
    """An attribute of an `IdLookup` that was built on the meta device, as Transformers' loader needs it.

    That loader sizes only parameters and buffers, and assigns `empty_like` of those that a checkpoint lacks.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        function = torch.zeros_like if function is torch.empty_like else function
        return super().__torch_function__(function, types, arguments, keywords or {})


_CANDIDATE = "candidate_"


class IndexerModule(torch.nn.Module):
    """The indexers are no buffers, because DistributedDataParallel overwrites those. Each tensor of the `state_dict`
    is also an attribute, which is a copy. Assigning all of them loads them.
    """

    _indexer: Indexer
    # These attributes have class defaults because older pickles lack them.
    _candidates: Indexer | None = None
    """It counts the ids that are not admitted yet."""
    _on_meta = False
    """Whether the device is still open. The indexers wait on the CPU meanwhile."""
    _in_step = False
    """Whether the indexers have changed only in collective calls since the ranks took rank 0's."""
    _assigned: dict[str, Tensor] | None = None
    """This holds the attributes that were assigned, until all of them are."""

    def _indexers(self) -> dict[str, Indexer]:
        """Returns the indexers by the prefix of their tensors' names."""
        return {"": self._indexer} | ({} if self._candidates is None else {_CANDIDATE: self._candidates})

    def _names(self) -> list[str]:
        if "_indexer" not in vars(self):
            return []
        return [prefix + name for prefix, indexer in self._indexers().items() for name in names_of(indexer)]

    def _tensors(self) -> dict[str, Tensor]:
        parts = {prefix: as_tensors(indexer) for prefix, indexer in self._indexers().items()}
        return {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}

    def _attribute(self, name: str) -> Tensor:
        if name not in self._names():
            raise AttributeError(name)
        prefix = _CANDIDATE if name.startswith(_CANDIDATE) else ""
        tensor = as_tensor(self._indexers()[prefix], name.removeprefix(prefix))
        return _Unloaded(tensor, requires_grad=False) if self._on_meta else tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._names():
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        else:
            self._assigned = assigned = {**(self._assigned or {}), name: value.detach()}
            if len(assigned) == len(self._names()):
                self._assigned = None
                self._load(assigned, assign=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self._assigned, tuple):  # Release 0.1 kept one pair here.
            self._assigned = dict([self._assigned])

    def _require_whole(self) -> None:
        if self._assigned is not None:
            names = self._names()
            wanted = "both keys and count" if len(names) == 2 else f"all of {', '.join(names)}"
            raise RuntimeError(f"only this IdLookup's {', '.join(self._assigned)} was assigned; assign {wanted}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=torch.int64, device=self._indexer.device)
        if (moved := fn(probe)) is not probe:
            self._move(moved.device)
        return super()._apply(fn, recurse)

    @atomic
    def _move(self, device: torch.device) -> None:
        if device.type != "meta" and device != self._indexer.device:
            moved = {prefix: indexer.to(device) for prefix, indexer in self._indexers().items()}
            self._indexer, self._candidates = moved[""], moved.get(_CANDIDATE)
        self._on_meta = device.type == "meta"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._tensors().items()})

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
        names = self._names()
        given = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        unexpected_keys += [prefix + name for name in given if name not in names]
        # A checkpoint that was made without an option lacks all of that option's tensors.
        options = [name for name in names if name in USAGE], [name for name in names if name.startswith(_CANDIDATE)]
        needed = [*KEYS, *(name for option in options if given.keys() & option for name in option)]
        if missing := [prefix + name for name in needed if name not in given]:
            missing_keys += missing
            return
        try:
            self._load({name: given[name] for name in needed}, local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}keys: {error}")

    @atomic
    def _load(self, tensors: dict[str, Tensor], assign: bool) -> None:
        """With `assign`, a module on the meta device moves to that of the keys, as its parameters would."""
        if assign and self._on_meta:
            self._checked(tensors)
            self._move(tensors["keys"].device)
        self._replace(self._checked(tensors))
        self._in_step, self._assigned = False, None

    def _checked(self, tensors: dict[str, Tensor]) -> list[Contents]:
        found = []
        for prefix, indexer in self._indexers().items():
            part = {name: tensors[prefix + name] for name in names_of(indexer) if prefix + name in tensors}
            found.append(checked(indexer, part) if part else Contents(indexer.decode([])))
        return found

    def _replace(self, contents: list[Contents]) -> None:
        for indexer, part in zip(self._indexers().values(), contents, strict=True):
            replace(indexer, part)


def saved_tensor(name: str, doc: str) -> Tensor:
    """Declares an attribute that stands for a tensor of the `state_dict`."""
    return cast(Tensor, property(lambda self: self._attribute(name), doc=doc))
