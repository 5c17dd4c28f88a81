"""What an indexer that evicts must do, written with a dict and `sorted`."""

from collections import Counter

MAX_USES = 2**31 - 1


class Model:
    def __init__(self, capacity, evict, min_idle=1):
        self.capacity, self.evict, self.min_idle = capacity, evict, min_idle
        self.clear()

    def clear(self):
        self.ids, self.keys, self.last_used, self.uses = {}, [], [], []
        self.clock, self.overflowed = 0, False

    def insert(self, keys, mask=None, now=None):
        """Takes hashable keys. Returns lists of their ids, of `new`, and of the key that each evicted or `None`."""
        self.clock = self.clock + 1 if now is None else max(self.clock, now)
        keys = [key if mask is None or mask[i] else None for i, key in enumerate(keys)]
        counts = Counter(key for key in keys if key is not None)
        unseen = [key for key in counts if key not in self.ids]
        for key in counts.keys() & self.ids.keys():
            self._use(self.ids[key], self.uses[self.ids[key]] + counts[key])
        idle = [id for id, time in enumerate(self.last_used) if time <= self.clock - self.min_idle]
        idle.sort(key=lambda id: (self.uses[id] if self.evict == "lfu" else 0, self.last_used[id], id))
        free, replaced = [*range(len(self.keys), self.capacity), *idle], {}
        self.overflowed |= len(unseen) > len(free)
        for key, id in zip(unseen, free, strict=False):
            if id == len(self.keys):
                for column in self.keys, self.last_used, self.uses:
                    column.append(None)
            replaced[key], self.keys[id], self.ids[key] = self.keys[id], key, id
            self.ids.pop(replaced[key], None)
            self._use(id, counts[key])
        firsts = {key: i for i, key in reversed(list(enumerate(keys)))}
        new = [key in replaced and firsts[key] == i for i, key in enumerate(keys)]
        return self.lookup(keys), new, [replaced[key] if first else None for key, first in zip(keys, new, strict=True)]

    def _use(self, id, uses):
        self.last_used[id], self.uses[id] = self.clock, min(uses, MAX_USES)

    def lookup(self, keys):
        return [self.ids.get(key, -1) for key in keys]

    def halve_uses(self):
        self.uses = [uses // 2 for uses in self.uses]
