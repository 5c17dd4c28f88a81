"""Sorted inputs, and their merge by NumPy's stable sort."""

import numpy as np

from tests.backends import random_values, ranks


def stable_order(keys, descending=False):
    return np.argsort(-ranks(keys) if descending else ranks(keys), axis=-1, kind="stable")


def sorted_pair(rng, lead, n, m, dtype, distinct=None, descending=False):
    """Two sorted inputs that draw on the same values."""
    both = random_values(rng, (*lead, n + m), dtype, distinct)
    return [np.take_along_axis(keys, stable_order(keys, descending), -1) for keys in (both[..., :n], both[..., n:])]


def merged_index(a, b, descending=False):
    return stable_order(np.concatenate([a, b], -1), descending)


def gathered(a, b, index):
    """The entries of two inputs' concatenation, in the order of `index`."""
    both = np.concatenate([a, b], index.ndim - 1)
    return np.take_along_axis(both, index.reshape(index.shape + (1,) * (both.ndim - index.ndim)), index.ndim - 1)
