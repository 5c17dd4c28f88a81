"""Hash tables: keys to values, and keys to ids."""

from keysift.hashing.eviction.container import Evicted, Usage
from keysift.hashing.hash_map import Found, HashMap
from keysift.hashing.indexer import Indexer
from keysift.hashing.unique import unique

__all__ = ["Evicted", "Found", "HashMap", "Indexer", "Usage", "unique"]
