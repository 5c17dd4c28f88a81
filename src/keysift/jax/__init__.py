"""Immutable containers for JAX's compiled loops."""

from keysift.jax.containers import HashMap, Indexer, PriorityQueue

__all__ = ["HashMap", "Indexer", "PriorityQueue"]
