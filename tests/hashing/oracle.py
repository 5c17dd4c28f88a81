"""What the containers must do, written as loops over a dict."""

import numpy as np

from tests.backends import FLOATS, random_values


def comparable(number):
    """Sorts and hashes in keysift's order: one zero, and one NaN above everything."""
    return (1, 0) if number != number else (0, number)


def as_numbers(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64) if array.dtype in FLOATS else array


def names_of(keys, key_shape=()):
    """A hashable name for each key of a batch, in row-major order."""
    rows = as_numbers(keys).reshape(-1, int(np.prod(key_shape))).tolist()
    return [tuple(map(comparable, row)) for row in rows]


def stored_keys(names, dtype, key_shape=()):
    rows = [[np.nan if is_nan else number + 0 for is_nan, number in name] for name in names]
    return np.array(rows, dtype).reshape(len(rows), *key_shape)


def missing_value(dtype):
    return np.array(np.nan if dtype in FLOATS else 0 if dtype.kind == "b" else -1).astype(dtype)


def draw_values(rng, shape, dtype, reduce="last"):
    """Awkward values with many ties; for a sum of floats, ones whose order cannot matter."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if reduce == "sum" and dtype in FLOATS:
        return rng.integers(-3, 4, shape).astype(dtype)
    return random_values(rng, shape, dtype, distinct=40)


class DictMap:
    def __init__(self, key_dtype, value_dtype, key_shape=(), value_shape=(), capacity=None):
        self.key_dtype, self.value_dtype = np.dtype(key_dtype), np.dtype(value_dtype)
        self.key_shape, self.value_shape, self.capacity = key_shape, value_shape, capacity
        self.clear()

    def clear(self):
        self.entries, self.overflowed = {}, False

    def insert(self, keys, values, reduce="last", mask=None):
        """Returns `won`, flat."""
        names, winners, sums = names_of(keys, self.key_shape), {}, {}
        values = values.reshape(len(names), int(np.prod(self.value_shape)))
        adds_as = np.float32 if values.dtype in FLOATS and values.itemsize == 2 else values.dtype
        for position, (name, value) in enumerate(zip(names, values, strict=True)):
            if mask is not None and not mask.flat[position]:
                continue
            old = self.entries.get(name)
            if old is None and len(self.entries) == self.capacity:
                self.overflowed = True
            elif reduce == "sum":
                with np.errstate(all="ignore"):
                    start = np.zeros(len(value), adds_as) if old is None else old.astype(adds_as)
                    sums[name] = sums.get(name, start) + value.astype(adds_as)
                    self.entries[name] = sums[name].astype(self.value_dtype)
            elif old is None or reduce == "last":
                self.entries[name], winners[name] = value, position
            elif reduce != "first":
                pairs = zip(names_of(value), names_of(old), strict=True)
                better = [new < held if reduce == "min" else new > held for new, held in pairs]
                if any(better):
                    self.entries[name], winners[name] = np.where(better, value, old), position
        return np.isin(np.arange(len(names)), list(winners.values()))

    def erase(self, keys, mask=None):
        for position, name in enumerate(names_of(keys, self.key_shape)):
            if mask is None or mask.flat[position]:
                self.entries.pop(name, None)

    def values_of(self, names):
        missing = np.full(int(np.prod(self.value_shape)), missing_value(self.value_dtype))
        values = [self.entries.get(name, missing) for name in names]
        return np.array(values, self.value_dtype).reshape(len(names), *self.value_shape)

    def find(self, keys):
        names = names_of(keys, self.key_shape)
        return self.values_of(names), np.array([name in self.entries for name in names], bool)

    def items(self):
        names = sorted(self.entries)
        return stored_keys(names, self.key_dtype, self.key_shape), self.values_of(names)


class DictIndexer:
    def __init__(self, key_dtype, key_shape=(), capacity=None):
        self.key_dtype, self.key_shape, self.capacity = np.dtype(key_dtype), key_shape, capacity
        self.clear()

    def clear(self):
        self.ids, self.overflowed = {}, False

    def insert(self, keys, mask=None):
        ids, new = [], []
        for position, name in enumerate(names_of(keys, self.key_shape)):
            active = mask is None or mask.flat[position]
            unseen = active and name not in self.ids
            fits = len(self.ids) != self.capacity
            self.overflowed |= bool(unseen and not fits)
            if unseen and fits:
                self.ids[name] = len(self.ids)
            ids.append(self.ids.get(name, -1) if active else -1)
            new.append(bool(unseen and fits))
        return ids, new

    def lookup(self, keys):
        return [self.ids.get(name, -1) for name in names_of(keys, self.key_shape)]

    def keys(self):
        return stored_keys(list(self.ids), self.key_dtype, self.key_shape)
