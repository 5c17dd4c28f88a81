"""Tables that are spread over the ranks of a `torch.distributed` group."""

from keysift.distributed.checkpoints import load
from keysift.distributed.hash_map import ShardedHashMap
from keysift.distributed.indexer import ShardedIndexer

__all__ = ["ShardedHashMap", "ShardedIndexer", "load"]
