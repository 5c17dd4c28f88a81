"""Maps without keysift: sorted keys, a table with a row for every 8 or 16-bit key, cuCollections, pandas and PyArrow.

Peers work on codes, which are a key's bits, or a 64-bit fingerprint of a wide key that fits no integer.
"""

import contextlib
import functools
import random

import numpy as np
import torch

from benchmarks import cuco, harness
from benchmarks.sweep.cases import Way
from benchmarks.sweep.tensors import WORDS, joined, plain, take, worst


@functools.cache
def _multipliers(width, device):
    stream = random.Random(0)
    return torch.tensor([stream.getrandbits(63) | 1 for _ in range(width)], device=device)


def codes(keys):
    if keys.ndim == 1:
        return keys.view(WORDS[keys.itemsize])
    if word := WORDS.get(keys.shape[1] * keys.itemsize):
        return keys.reshape(-1).view(word)
    return (keys.view(WORDS[keys.itemsize]) * _multipliers(keys.shape[1], keys.device)).sum(1)


def by_rows(flags, values):
    """Returns one flag for each row, in a shape that broadcasts against the values."""
    return flags[:, None] if values.ndim > 1 else flags


def finders(held):
    """Returns functions that give each code's position among the sorted `held`, and whether it is there."""

    def search(codes):
        positions = torch.searchsorted(held, codes, out_int32=True).clamp_(max=len(held) - 1)
        return positions, held[positions] == codes

    def signed(positions):
        return positions, positions >= 0

    ways = {"torch.searchsorted": search}
    if held.itemsize <= 2:
        # Negative codes count from the table's end.
        table = torch.full((1 << 16,), -1, dtype=torch.int32, device=held.device)
        table[held.int()] = torch.arange(len(held), dtype=torch.int32, device=held.device)
        ways["a table of all keys"] = lambda codes: signed(table[codes.int()])
    if held.is_cpu and (pandas := harness.peer("pandas")):
        index = pandas.Index(held.numpy())
        ways["pandas"] = lambda codes: signed(torch.from_numpy(index.get_indexer(codes.numpy())))
    return ways


def runs(codes, return_inverse=False):
    """Returns the distinct codes, a stable order, each code's start in that order, its count, and perhaps all ids."""
    in_order, order = codes.sort(stable=True)
    distinct, *ids, counts = in_order.unique_consecutive(return_inverse=return_inverse, return_counts=True)
    ids = torch.empty_like(order).scatter_(0, order, *ids) if return_inverse else None
    return distinct, order, counts.cumsum(0) - counts, counts, ids


def factorizers(on_cpu):
    """Returns functions that give the distinct codes, and the ids of all."""

    def with_pandas(codes):
        ids, distinct = pandas.factorize(codes.numpy())
        return torch.from_numpy(distinct), torch.from_numpy(ids)

    def with_arrow(codes):
        encoded = arrow.array(codes.numpy()).dictionary_encode()
        return torch.from_dlpack(encoded.dictionary), torch.from_dlpack(encoded.indices)

    ways = {"torch.unique": lambda codes: codes.unique(return_inverse=True)}
    if on_cpu and (pandas := harness.peer("pandas")):
        ways["pandas"] = with_pandas
    if on_cpu and (arrow := harness.peer("pyarrow")):
        ways["PyArrow"] = with_arrow
    return ways


def all_narrow_codes(codes):
    """Gives every possible 8 or 16-bit code an id, present or not."""
    half = 1 << (8 * codes.itemsize - 1)
    return torch.arange(-half, half, device=codes.device).to(codes.dtype), codes.long() + half


def first_positions(ids, count, reduce="amin"):
    positions = torch.arange(len(ids), device=ids.device)
    return positions.new_zeros(count).scatter_reduce_(0, ids.long(), positions, reduce, include_self=False)


def _assigned(distinct, winners, held_values, values, return_won):
    held = len(held_values)
    table = take(values, (winners - held).clamp_(min=0) if held else winners)
    if held:
        table = table.where(by_rows(winners >= held, table), take(held_values, winners.clamp(max=held - 1)))
    return distinct, table, _won(winners, held, len(values)) if return_won else None


def _won(winners, held, count):
    return torch.zeros(held + count, dtype=torch.bool, device=winners.device).index_fill_(0, winners, True)[held:]


def assign_by_sorting(held, held_values, codes, values, reduce, return_won):
    """Returns the distinct codes, their values, and the entries that won, for `"first"` and `"last"`."""
    distinct, order, starts, counts, _ = runs(joined(held, codes))
    winners = order[starts if reduce == "first" else starts + counts - 1]
    return _assigned(distinct, winners, held_values, values, return_won)


def insert_by_ids(factorize, held, held_values, codes, values, reduce, return_won):
    """Returns the distinct codes, their values, and the entries that won."""
    distinct, ids = factorize(joined(held, codes))
    ids, values, held_values = ids.long(), plain(values), plain(held_values)
    if reduce in ("first", "last"):
        winners = first_positions(ids, len(distinct), "amin" if reduce == "first" else "amax")
        return _assigned(distinct, winners, held_values, values, return_won)
    parts = [(ids[: len(held)], held_values)] * (len(held) > 0) + [(ids[len(held) :], values)]
    shape = (len(distinct), *values.shape[1:])
    if reduce == "sum":
        # PyTorch adds narrow numbers by compare-and-swap, which is slow, and rounds each partial sum.
        summed = torch.float32 if values.is_floating_point() else torch.int32
        table = values.new_zeros(shape, dtype=summed if values.itemsize < 4 else values.dtype)
        for rows, part in parts:
            table.index_add_(0, rows, part.to(table.dtype))
        return distinct, table.to(values.dtype), None
    table = values.new_full(shape, worst(values.dtype, reduce == "max"))
    for rows, part in parts:
        table.scatter_reduce_(0, by_rows(rows, part).expand_as(part), part, f"a{reduce}")
    if not return_won:
        return distinct, table, None
    positions = torch.arange(len(ids), device=ids.device)
    best = positions.where(joined(held_values, values) == table[ids], len(ids))
    winners = positions.new_full(shape, len(ids)).scatter_reduce_(0, ids, best, "amin")
    return distinct, table, (winners[ids] == positions)[len(held) :]


def amending(held, held_values, insert, reduce, room, check):
    """Returns a way that reduces a batch alone, and so takes no time in proportion to the table.

    It leaves new entries unsorted behind the old, which a later call would have to pay for.
    """
    find = finders(held)["torch.searchsorted"]
    table = held_values.new_empty(len(held) + room, *held_values.shape[1:])
    combine = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "first": lambda old, new: old}.get(reduce)

    def call(*inputs):
        distinct, new, _ = insert(held[:0], held_values[:0], *inputs)
        positions, found = find(distinct)
        new = combine(take(table, positions), new).where(by_rows(found, new), new) if combine else new
        rows = positions.where(found, torch.arange(len(held), len(held) + len(new), device=new.device))
        table[rows] = new
        return distinct, found

    def check_table(result):
        distinct, found = result
        stored = torch.cat([torch.ones_like(held, dtype=torch.bool), ~found])
        check((torch.cat([held, distinct])[stored], table[: len(stored)][stored]), False)

    return Way(call, lambda: table[: len(held)].copy_(held_values), check=check_table)


def in_cuco(load, held_values, call, check, values=None, writes=True):
    """Returns a way for each setting of cuCollections, if it can hold the entries. One table exists at a time.

    `call` takes the table and the job's inputs, and `check` takes the table and the result.
    """
    words = [each for each in (load.held_keys, held_values, load.keys, values) if each is not None]
    if load.draw.on_cpu or any(each.ndim > 1 or each.itemsize < 4 for each in words):
        return {}
    # It reserves -1 and -2.
    if any(((codes(each) | 1) == -1).any() for each in words):
        return {}
    tables, stack = {}, load.draw.resources.enter_context(contextlib.ExitStack())

    def reset(setting):
        if new := setting not in tables:
            tables.clear()
            stack.close()
            table = cuco.Map(load.capacity or load.held, load.dtype, held_values.dtype, setting)
            tables[setting] = stack.enter_context(table)
        if new or writes:
            tables[setting].clear()
            if load.held:
                tables[setting].insert(load.held_keys, held_values)

    def way(setting):
        return Way(
            lambda *inputs: call(tables[setting], *inputs),
            lambda: reset(setting),
            check=lambda result: check(tables[setting], result),
        )

    return {f"{cuco.NAME} ({setting})": way(setting) for setting in cuco.SETTINGS}


def distinct_on_cpu():
    """Returns functions that give the distinct codes alone."""
    ways = {"NumPy": lambda codes: torch.from_numpy(np.unique(codes.numpy()))}
    if pandas := harness.peer("pandas"):
        ways["pandas"] = lambda codes: torch.from_numpy(pandas.unique(codes.numpy()))
    if arrow := harness.peer("pyarrow"):
        ways["PyArrow"] = lambda codes: torch.from_dlpack(arrow.array(codes.numpy()).unique())
    return ways
