"""Stable merges of sorted arrays."""

from keysift.merging.merge import Merged, merge, merge_by_key

__all__ = ["Merged", "merge", "merge_by_key"]
