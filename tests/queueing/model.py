"""A queue and its model in heapq, driven side by side."""

import heapq

import numpy as np

import keysift as ks
from tests.backends import FLOATS, ranks


def padding_key(dtype, largest):
    if dtype in FLOATS:
        return -np.inf if largest else np.inf
    return np.iinfo(dtype).min if largest else np.iinfo(dtype).max


class Checked:
    """Pushes `keys` from first to last, each with its position as its value, and checks all that comes back."""

    def __init__(self, backend, keys, capacity=None, *, grow=True, largest=False):
        self.backend, self.keys, self.largest = backend, keys, largest
        order = (-ranks(keys) if largest else ranks(keys)).reshape(len(keys), -1)
        self.order = list(map(tuple, order.tolist()))
        self.queue = ks.PriorityQueue(capacity, grow=grow, largest=largest, key_shape=keys.shape[1:])
        self.room = np.inf if grow else capacity
        self.heap, self.pushed, self.overflowed = [], 0, False

    def push(self, n, mask=None):
        positions = np.arange(self.pushed, min(self.pushed + n, len(self.keys)), dtype=np.int32)
        self.pushed += len(positions)
        mask = None if mask is None else mask[: len(positions)]
        array = self.backend.array
        self.queue.push(array(self.keys[positions]), array(positions), mask=None if mask is None else array(mask))
        for position in (positions if mask is None else positions[mask]).tolist():
            heapq.heappush(self.heap, (self.order[position], position))
        if len(self.heap) > self.room:
            self.heap, self.overflowed = sorted(self.heap)[: self.room], True

    def pop(self, n, limit_at=None):
        """`limit_at` is the position of the key that serves as the limit."""
        worst = np.inf if limit_at is None else self.order[limit_at][0]
        expected = []
        while self.heap and len(expected) < n and self.heap[0][0][0] <= worst:
            expected.append(heapq.heappop(self.heap))
        limit = None if limit_at is None else self.backend.array(self.keys[limit_at].flat[0])
        self.compare(self.queue.pop(n, limit=limit), n, expected)

    def peek(self, n):
        self.compare(self.queue.peek(n), n, heapq.nsmallest(n, self.heap))

    def compare(self, popped, n, expected):
        positions = np.array([position for _, position in expected], np.int32)
        keys = np.full((n, *self.keys.shape[1:]), padding_key(self.keys.dtype, self.largest), self.keys.dtype)
        keys[: len(positions)] = self.keys[positions]
        self.backend.assert_same(popped.valid, np.arange(n) < len(positions))
        self.backend.assert_same(popped.values, np.pad(positions, (0, n - len(positions))))
        self.backend.assert_same(popped.keys, keys)
        self.backend.assert_same(self.queue.size, len(self.heap))
        self.backend.assert_same(self.queue.overflowed, np.array(self.overflowed))

    def run_at_random(self, rng, batch):
        """Until the keys are used up and the queue is empty. It fills on the whole, but sometimes drains."""
        while self.pushed < len(self.keys):
            n = int(rng.choice([1, batch, rng.integers(batch + 1), rng.integers(3 * batch)]))
            self.push(n, rng.random(n) < rng.choice([0, 0.3, 0.9]) if rng.random() < 0.3 else None)
            n, choice = int(rng.integers(batch if rng.random() < 0.95 else 8 * batch)), rng.random()
            if choice < 0.4:
                self.pop(n)
            elif choice < 0.6 and self.heap:
                self.pop(n, limit_at=self.heap[rng.integers(min(len(self.heap), n + 1))][1])
            elif choice < 0.7:
                self.peek(n)
        self.pop(len(self.heap) + 3)
