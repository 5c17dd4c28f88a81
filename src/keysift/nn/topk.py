"""Top-k as a module."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from keysift.backends import as_count
from keysift.errors import refuse_torchscript
from keysift.selection import TopK, segment_topk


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
