"""The batched priority queue."""

from keysift.queueing.priority_queue import PriorityQueue
from keysift.queueing.store import Popped

__all__ = ["Popped", "PriorityQueue"]
