"""Hash tables: keys to values, and keys to ids."""

from keysift.hashing.hash_map import Found, HashMap
from keysift.hashing.indexer import Indexer
from keysift.hashing.unique import unique

__all__ = ["Found", "HashMap", "Indexer", "unique"]
