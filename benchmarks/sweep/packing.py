"""Records as keys, against joining and splitting the leaves' bytes. Peers need not give zeros and NaNs one form."""

import math

import torch

import keysift as ks
from benchmarks.sweep.cases import Job
from benchmarks.sweep.tensors import DTYPES, WORDS, assert_equal, plain, random_data


def random_leaves(draw):
    widths = [draw.width(f"width {i}", 32, 0.35) for i in range(draw.log("leaves", 1, 8))]
    entries = draw.size("entries", sum(widths))
    dtypes = [draw.choice(f"dtype {i}", (*DTYPES, torch.bool)) for i in range(len(widths))]
    return [random_data((entries, width), dtype, draw.device) for width, dtype in zip(widths, dtypes, strict=True)]


def widest_word(leaves):
    """Returns the widest dtype in which PyTorch can move all the leaves."""
    return WORDS[math.gcd(4, *(leaf[0].nbytes for leaf in leaves))]


def concatenated(leaves, word):
    padding = -sum(leaf[0].nbytes for leaf in leaves) % 4 // word.itemsize
    zeros = [leaves[0].new_zeros(len(leaves[0]), padding, dtype=word)] if padding else []
    return torch.cat([leaf.view(word) for leaf in leaves] + zeros, 1).view(torch.int32)


def pack(draw):
    leaves = random_leaves(draw)
    word = widest_word(leaves)

    def check(result, _):
        assert_equal(result, concatenated(leaves, torch.int8), "words")

    peers = {"torch.cat": lambda *leaves: concatenated(leaves, word)}
    return Job(tuple(leaves), lambda *leaves: ks.pack(leaves), peers, check)


def unpack(draw):
    leaves = random_leaves(draw)
    like, word = [leaf[0] for leaf in leaves], widest_word(leaves)
    lengths = [leaf.nbytes // word.itemsize for leaf in like]

    def split(words):
        parts = words.view(word)[:, : sum(lengths)].split(lengths, 1)
        copies = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        return [copy.view(leaf.dtype) for copy, leaf in zip(copies, like, strict=True)]

    def check(result, _):
        for leaf, expected in zip(result, leaves, strict=True):
            assert_equal(leaf, plain(expected), "values")

    return Job((concatenated(leaves, word),), lambda words: ks.unpack(words, like), {"torch.split": split}, check)


OPERATIONS = (pack, unpack)
