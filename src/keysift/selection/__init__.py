"""The k best scores of each row or group, and k draws from each row."""

from keysift.selection.functions import TopK, group_topk, group_topk_mask, segment_topk, segment_topk_mask, topk
from keysift.selection.sample import segment_sample

__all__ = ["TopK", "group_topk", "group_topk_mask", "segment_sample", "segment_topk", "segment_topk_mask", "topk"]
