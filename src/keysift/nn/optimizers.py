"""What an optimizer remembers of each row of a weight, and how that starts afresh."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim

_KNOWN = optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW, optim.SparseAdam
_ROW_STATES = "momentum_buffer", "sum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def require_trackable(optimizer: Any, weight: Tensor) -> None:
    if not isinstance(optimizer, _KNOWN):
        names = ", ".join(kind.__name__ for kind in _KNOWN)
        raise TypeError(f"optimizer must be one of torch.optim's {names}; got {type(optimizer).__name__}")
    if not any(parameter is weight for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("optimizer does not update this IdEmbedding's weight; track the one that does")


def row_states(optimizer: optim.Optimizer, weight: Tensor) -> list[tuple[Tensor, float]]:
    """Returns the tensors that have a row for each of the weight's, and the number that fills a fresh row."""
    state, first_sum = optimizer.state.get(weight, {}), optimizer.defaults.get("initial_accumulator_value", 0)
    return [
        (state[name], float(first_sum if name == "sum" else 0)) for name in _ROW_STATES if state.get(name) is not None
    ]


def compact(optimizer: optim.Optimizer, weight: Tensor) -> None:
    """SGD appends each sparse gradient to its momentum, which would grow without end unless its repeats were summed."""
    state = optimizer.state.get(weight, {})
    if (momentum := state.get("momentum_buffer")) is not None and momentum.is_sparse:
        state["momentum_buffer"] = momentum.coalesce()


def zero_sparse_rows(state: Tensor, rows: Tensor, new: Tensor) -> None:
    is_fresh = torch.zeros(len(state) + 1, dtype=torch.bool, device=state.device)
    is_fresh.index_fill_(0, torch.where(new, rows, len(state)).reshape(-1), True)
    state._values().masked_fill_(is_fresh[state._indices()[0], None], 0)
