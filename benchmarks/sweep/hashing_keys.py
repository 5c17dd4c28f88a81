"""Batches of keys, and containers with a history. Each key stands for a small number, on which the checks work."""

import math

import torch

from benchmarks.sweep.hashing_peers import codes
from benchmarks.sweep.tensors import DTYPES, WORDS, plain

KEY_DTYPES = (*DTYPES, *[torch.int64] * 8, *[torch.int32] * 4)


class Workload:
    """A batch of keys, and the keys that a container holds before it: those of the numbers below `held`."""

    def __init__(self, draw, value_width=1, history=(None,)):
        self.draw, self.dtype, self.width = draw, draw.choice("keys", KEY_DTYPES), draw.width("key width", 8, 0.2)
        self.layout = draw.choice("layout", ("random", "random", "dense", *["strided"] * (self.width == 1)))
        # Floats keep their top two bits clear, and so are finite.
        self.bits = 8 * self.dtype.itemsize - 2 * self.dtype.is_floating_point
        limit, width = min(2**28, 2 ** (self.bits * self.width)), max(self.width, value_width)
        self.history, n = draw.choice("history", history), draw.size("batch", width)
        self.held = draw.note("held", min(draw.size("held", width), limit // 2)) if self.history else 0
        skew = draw.choice("skew", ("distinct", "uniform", "Zipf"))
        span = n if skew == "distinct" else draw.log("among", 1, n)
        numbers = torch.randperm(n, device=draw.device)
        if skew != "distinct":
            uniform = torch.rand(n, dtype=torch.float64, device=draw.device)
            numbers = (uniform * span if skew == "uniform" else (span + 1) ** uniform - 1).long().clamp(max=span - 1)
        if self.held:
            hits = numbers % 4 < 4 * draw.choice("hits", (0, 0.5, 0.75, 1))
            numbers = (numbers * 1_000_000_007 % self.held).where(hits, numbers + self.held)
        self.universe = min(limit, self.held + span)
        self.numbers, self.limit = numbers % self.universe, limit
        self.keys = self.keys_of(self.numbers)
        self.held_keys = self.keys_of(torch.arange(self.held, device=draw.device))
        self.held_codes, self.held_order = codes(self.held_keys).sort()
        self.shape = (self.width,) if self.width > 1 else ()

    def keys_of(self, numbers):
        """Returns keys that differ exactly where the numbers do. A wide key is a point of a lattice."""
        if self.width > 1:
            base = min(2**self.bits, math.ceil((2 * self.universe) ** (1 / self.width)) + 1)
            numbers = torch.stack([numbers // base**axis % base for axis in range(self.width)], 1)
        if self.layout == "strided":
            numbers = numbers << max(0, self.bits - 29)
        for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D) if self.layout == "random" else ():
            numbers = numbers * multiplier & (2**self.bits - 1 if self.bits < 64 else -1)
            numbers = numbers ^ (numbers >> self.bits // 2 & 2 ** (self.bits // 2) - 1)
        return numbers.to(WORDS[self.dtype.itemsize]).view(self.dtype)

    def mask(self):
        """Returns a mask or `None`, and a function that keeps the rows which it lets through."""
        if not self.draw.flag("mask", 0.15):
            return None, lambda rows: rows
        mask = torch.rand(len(self.keys), device=self.draw.device) < 0.7
        mask[0] = True
        return mask, lambda rows: plain(rows)[mask]

    def filler(self, kind, values=None, grow=False):
        """Returns a function that brings a container through its history. Unless that grows, it is always the same."""
        self.capacity = None if grow else self.draw.note("capacity", self.room())
        options = {"key_dtype": self.dtype, "key_shape": self.shape, "device": self.draw.device, "grow": grow}
        options |= {} if values is None else {"value_dtype": values.dtype, "value_shape": tuple(values.shape[1:])}
        self.container, length = None, math.ceil(self.held / 7) if self.history == "batches" else max(1, self.held)
        others = self.keys_of(torch.arange(self.held, min(self.limit, 2 * self.held), device=self.draw.device))

        def fill():
            if grow or self.container is None:
                self.container = kind(self.capacity, **options)
            else:
                self.container.clear()
            if self.history == "erased":
                self.container.insert(others, values[: len(others)])
                self.container.erase(others)
            for low in range(0, self.held, length):
                self.container.insert(
                    *(each[low : low + length] for each in (self.held_keys, values) if each is not None)
                )
            if self.history == "frozen":
                self.container.freeze()

        return fill

    def room(self):
        entries = self.held + int((self.numbers.unique() >= self.held).sum())
        return math.ceil(entries * self.draw.choice("room", (1, 1.25, 2)))
