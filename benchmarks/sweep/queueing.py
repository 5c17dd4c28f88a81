"""Steps of pushes and pops, against a pool of keys that is sorted, merged into, or searched by `torch.topk`.

Peers carry 4-byte ids, and read each popped value once from an array that holds them all, which costs them nothing to
write. They give a masked entry the worst key. Where our keys are pairs, theirs are the same bits as one integer.
"""

import functools
import math

import numpy as np
import torch

import keysift as ks
from benchmarks.sweep.cases import Job, Way
from benchmarks.sweep.merging import by_searching
from benchmarks.sweep.tensors import (
    DTYPES,
    PATTERNS,
    as_tensor,
    assert_equal,
    joined,
    numpy_holds,
    plain,
    random_data,
    random_values,
    reverse,
    take,
    wide,
    worst,
)

HALVES = {torch.int16: torch.int8, torch.int32: torch.int16, torch.int64: torch.int32}


def split_in_pairs(keys):
    """Returns pairs of signed halves, which are in the order of the keys."""
    pairs = keys.view(HALVES[keys.dtype]).view(-1, 2).flip(1)
    pairs[:, 1] ^= torch.iinfo(pairs.dtype).min
    return pairs


def queue_job(draw, plan):
    """`plan(width)` gives the entries held at first, the room, the batch, and how many leave after each push."""
    dtype, largest, device = draw.choice("dtype", DTYPES), draw.flag("largest", 0.3), draw.device
    leaves = draw.choice("leaves", (0, 1, 1, 1, 3))
    value_dtype, inner = random_values(draw, 32) if leaves else (None, ())
    held, room, batch, pops = plan(max(1, leaves * math.prod(inner)))
    # A beam cannot be overfilled and then popped.
    history = draw.choice("history", ("one push", "many pushes", *["half popped"] * (room > held))) if held else None
    gone = held if history == "half popped" else 0
    start, end = gone + held, gone + held + len(pops) * batch
    keys = random_data((end,), dtype, device, draw.choice("pattern", PATTERNS))
    values = [random_data((end, *inner), value_dtype, device) for _ in range(leaves)]
    mask = torch.rand(end, device=device) < 0.7 if draw.flag("mask", 0.25) else None
    limit = plain(keys)[end // 2].item() if draw.flag("limit", 0.2) and sum(pops[:-1]) == 0 else None
    grow = room > held and draw.flag("grow", 0.25)
    pairs = dtype in HALVES and limit is None and draw.flag("pairs", 0.4)
    our_keys = split_in_pairs(keys) if pairs else keys
    steps = [(slice(start + i * batch, start + (i + 1) * batch), count) for i, count in enumerate(pops)]
    ids, padding = torch.arange(end, dtype=torch.int32, device=device), worst(plain(keys).dtype, largest)
    first_keys, first_ids = (each[gone:] for each in plain(keys)[:start].sort(descending=largest, stable=True))
    first_ids, queue = first_ids.int(), None

    def push(part, mask=None):
        queue.push(our_keys[part], [leaf[part] for leaf in values] or None, mask=mask)

    def reset():
        nonlocal queue
        if grow or queue is None:
            queue = ks.PriorityQueue(
                None if grow else max(room, start), grow=grow, largest=largest, key_shape=our_keys.shape[1:]
            )
        else:
            queue.clear()
        length = math.ceil(start / 11) if history == "many pushes" else max(1, start)
        for low in range(0, max(1, start), length):
            push(slice(low, min(start, low + length)))
        if gone:
            queue.pop(gone)

    def ours(*_):
        popped = []
        for part, count in steps:
            push(part, None if mask is None else mask[part])
            popped += [queue.pop(count, limit=limit)] if count else []
        return popped

    def within(keys):
        return keys >= limit if largest else keys <= limit

    def peer(step, *_):
        pool, popped = (first_keys, first_ids), []
        for part, count in steps:
            new = plain(keys)[part] if mask is None else plain(keys)[part].where(mask[part], padding)
            (best, best_ids), pool = step(*pool, new, ids[part], count)
            if count:
                best = best if limit is None else best.where(within(best), padding)
                popped.append((best, [take(leaf, best_ids) for leaf in values]))
        return popped

    def split(keys, ids, count):
        return (keys[:count], ids[:count]), (keys[count:room], ids[count:room])

    def sort(pool, pool_ids, new, new_ids, count):
        keys, order = joined(pool, new).sort(descending=largest, stable=True)
        return split(keys, joined(pool_ids, new_ids)[order[:room]], count)

    def merge(pool, pool_ids, new, new_ids, count):
        new, order = new.sort(descending=largest, stable=True)
        keys, index = by_searching(pool, new, largest)
        return split(keys, torch.cat([pool_ids, new_ids[order]])[index[:room]], count)

    def select(pool, pool_ids, new, new_ids, count):
        keys, ids = joined(pool, new), joined(pool_ids, new_ids)
        best, where = keys.topk(count or room, largest=largest, sorted=count > 0)
        return ((best, ids[where]),) * 2

    def select_in_place(*_):
        """Each batch takes the places that the last pop left free."""
        pool, pool_ids, popped = spare_keys, spare_ids, []
        free = torch.arange(held, held + batch, device=device)
        for part, count in steps:
            pool[free] = plain(keys)[part] if mask is None else plain(keys)[part].where(mask[part], padding)
            pool_ids[free] = ids[part]
            best, free = pool.topk(count, largest=largest)
            best_ids = pool_ids[free]
            best = best if limit is None else best.where(within(best), padding)
            popped.append((best, [take(leaf, best_ids) for leaf in values]))
        return popped

    def refill():
        spare_keys[:held], spare_ids[:held] = plain(keys)[unordered], unordered

    def with_numpy(pool, pool_ids, new, new_ids, count):
        """NumPy's stable sort finds the pool's run, and merges the batch into it."""
        keys, ids = np.concatenate([pool, new]), np.concatenate([pool_ids, new_ids])
        order = np.argsort(reverse(keys) if largest else keys, kind="stable")[:room]
        return split(torch.from_numpy(keys[order]), torch.from_numpy(ids[order]), count)

    def check(result, ours):
        pool, results, wide_keys = first_ids.long(), iter(result), wide(keys)
        for part, count in steps:
            pool = torch.cat([pool, ids[part] if mask is None else ids[part][mask[part]]])
            pool = pool[wide_keys[pool].sort(descending=largest, stable=True).indices[:room]]
            if count:
                best, pool, popped = pool[:count], pool[count:], next(results)
                best = best if limit is None else best[within(wide_keys[best])]
                expected = our_keys[best] if ours and pairs else wide_keys[best]
                assert_equal(as_tensor(popped[0])[: len(best)], expected, "keys")
                if ours:
                    assert_equal(popped.valid, ids[:count] < len(best), "valid")
                    for leaf, source in zip(popped.values or (), values, strict=True):
                        assert_equal(leaf[: len(best)], plain(source)[best], "values")

    peers = {"torch.sort": functools.partial(peer, sort)}
    if held:
        peers["torch.sort and torch.searchsorted"] = functools.partial(peer, merge)
    if held and set(pops) == {batch} and room > held:
        unordered = first_ids.sort().values
        spare_keys, spare_ids = plain(keys).new_empty(held + batch), ids.new_empty(held + batch)
        peers["torch.topk"] = Way(select_in_place, refill)
    else:
        peers["torch.topk"] = functools.partial(peer, select)
    if numpy_holds(draw, dtype):
        peers["NumPy"] = functools.partial(peer, with_numpy)
    pushed = tuple(each[start:] for each in (keys, *values))
    return Job(pushed, Way(ours, reset, waits=grow), peers, check, stateful=True)


def push_and_pop(draw):
    def plan(width):
        held = draw.size("held", 2 * width)
        batch = draw.log("batch", 1, held)
        return held, held + batch, batch, [batch] * draw.log("steps", 1, min(16, 2 * draw.max_size // (held * width)))

    return queue_job(draw, plan)


def fill_and_drain(draw):
    def plan(width):
        batch = draw.size("batch", width)
        return 0, batch, batch, [batch if draw.flag("all popped") else draw.log("popped", 1, batch)]

    return queue_job(draw, plan)


def beam(draw):
    """Pushes into a full fixed queue, and pops once at the end."""

    def plan(width):
        room, batch = draw.log("beam", 1, draw.max_size // (2 * width)), draw.size("batch", 2 * width)
        steps = draw.log("steps", 1, min(16, draw.max_size // (max(room, batch) * width)))
        return room, room, batch, [0] * (steps - 1) + [draw.log("popped", 1, room)]

    return queue_job(draw, plan)


OPERATIONS = (push_and_pop, push_and_pop, fill_and_drain, beam)
