"""The k best scores of each row or group."""

from keysift.selection.functions import TopK, group_topk, group_topk_mask, segment_topk, segment_topk_mask, topk

__all__ = ["TopK", "group_topk", "group_topk_mask", "segment_topk", "segment_topk_mask", "topk"]
