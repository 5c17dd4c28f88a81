"""Records as keys: pytrees and frames to and from 32-bit words."""

from keysift.packing.records import pack, unpack

__all__ = ["pack", "unpack"]
