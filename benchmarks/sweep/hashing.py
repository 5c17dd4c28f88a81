"""Hash maps, indexers and `unique`."""

import functools
import math

import torch

import keysift as ks
from benchmarks import cuco
from benchmarks.sweep import hashing_peers as peers
from benchmarks.sweep.cases import Job, Way
from benchmarks.sweep.eviction import evicting_insert
from benchmarks.sweep.hashing_keys import Workload
from benchmarks.sweep.hashing_peers import by_rows, codes, first_positions
from benchmarks.sweep.tensors import DTYPES, assert_equal, clone, joined, plain, random_data, random_values, take


def unique(draw):
    load = Workload(draw)
    index, inverse, counts = (draw.flag(f"return_{name}", 0.4) for name in ("index", "inverse", "counts"))

    def ours(keys):
        result = ks.unique(keys, return_index=index, return_inverse=inverse, return_counts=counts, key_shape=load.shape)
        return result if index or inverse or counts else (result,)

    def by_ids(factorize, keys):
        distinct, ids = factorize(codes(keys))
        first = first_positions(ids, len(distinct)) if index or load.width > 1 else None
        return take(keys, first) if load.width > 1 else distinct, first, ids, ids.bincount() if counts else None

    def by_sorting(keys):
        distinct, order, starts, lengths, ids = peers.runs(codes(keys), inverse)
        first = order[starts] if index or load.width > 1 else None
        return take(keys, first) if load.width > 1 else distinct, first, ids, lengths

    def check(result, ours):
        first = first_positions(load.numbers, load.universe)[load.numbers]
        first, ids, lengths = first.unique(return_inverse=True, return_counts=True)
        distinct = codes(load.keys)[first]
        if not ours:
            return assert_equal(codes(result[0]).sort().values, distinct.sort().values, "keys")
        expected = [distinct] + [first] * index + [ids] * inverse + [lengths] * counts
        for place, (found, wanted) in enumerate(zip([codes(result[0]), *result[1:]], expected, strict=True)):
            assert_equal(found, wanted, f"output {place}")

    def by_torch(keys):
        result = codes(keys).unique(return_inverse=inverse, return_counts=counts)
        return result if inverse or counts else (result,)

    ways = {name: functools.partial(by_ids, way) for name, way in peers.factorizers(draw.on_cpu).items()}
    ways["torch.sort"] = by_sorting
    if load.width == 1 and not index:
        ways["torch.unique"] = by_torch
        for name, way in peers.distinct_on_cpu().items() if draw.on_cpu and not (inverse or counts) else ():
            ways[name] = lambda keys, way=way: (way(codes(keys)),)
    return Job((load.keys,), Way(ours, waits=True), ways, check)


def map_insert(draw):
    reduce = draw.choice("reduce", ("last", "last", "first", "sum", "sum", "min", "max"))
    dtype, inner = random_values(draw, dtypes=(*DTYPES, *[torch.bool] * (reduce in ("first", "last"))))
    load = Workload(draw, math.prod(inner), (None, None, "filled", "batches", "erased"))
    shape = (load.held + len(load.keys), *inner)
    if reduce == "sum":
        # Small whole numbers of both signs have the same float sum in any order.
        stored = plain(torch.empty(0, dtype=dtype)).dtype
        values = torch.randint(-3, 4, shape, device=draw.device).to(stored).view(dtype)
    else:
        values = random_data(shape, dtype, draw.device)
    held_values, values = values[: load.held], clone(values[load.held :])
    return_won = (reduce in ("first", "last") or (reduce != "sum" and not inner)) and draw.flag("return_won", 0.25)
    (mask, masked), grow = load.mask(), draw.flag("grow", 0.3)
    fill, sorted_values = load.filler(ks.HashMap, held_values, grow), plain(held_values)[load.held_order]

    def ours(keys, values):
        return load.container.insert(keys, values, reduce=reduce, mask=mask, return_won=return_won)

    def peer(insert, held, held_values, keys, values):
        return insert(held, held_values, masked(codes(keys)), masked(values), reduce, return_won)

    def check(result, ours):
        held = torch.arange(load.held, device=draw.device)
        numbers, expected, won = ways[0](held, held_values, masked(load.numbers), masked(values), reduce, return_won)
        keys = load.keys_of(numbers)
        if ours:
            assert len(load.container) == len(numbers) and not load.container.overflowed, "the size is wrong"
            assert_equal(load.container.get(keys), expected, "values")
            if return_won:
                assert_equal(masked(result), won, "won")
        else:
            distinct, order = result[0].sort()
            assert_equal(plain(result[1])[order[torch.searchsorted(distinct, codes(keys))]], expected, "values")

    factorizers, assigns = peers.factorizers(draw.on_cpu), reduce in ("first", "last")
    if codes(load.keys).itemsize <= 2 and not assigns:
        factorizers["a table of all keys"] = peers.all_narrow_codes
    inserts = {name: functools.partial(peers.insert_by_ids, way) for name, way in factorizers.items()}
    if assigns:
        del inserts["torch.unique"]
        inserts = {"torch.sort": peers.assign_by_sorting, **inserts}
    ways = list(inserts.values())
    others = {name: functools.partial(peer, way, load.held_codes, sorted_values) for name, way in inserts.items()}
    # Amending would round a 16-bit sum twice.
    if load.held and not return_won and not (reduce == "sum" and dtype in (torch.float16, torch.bfloat16)):
        insert = functools.partial(peer, ways[0])
        others["a search of the old keys"] = peers.amending(
            load.held_codes, sorted_values, insert, reduce, len(values), check
        )
    if assigns and not (grow or return_won or mask is not None):

        def check_cuco(table, _):
            """Any of a key's duplicates may win."""
            once = (load.numbers.bincount()[load.numbers] == 1) & (load.numbers >= load.held)
            stored = table.get(load.keys)
            assert (codes(stored) != -1).all(), "keys are missing"
            assert_equal(plain(stored)[once], plain(values)[once], "values")

        others |= peers.in_cuco(load, held_values, lambda table, *both: table.insert(*both, reduce), check_cuco, values)
    return Job((load.keys, values), Way(ours, fill, waits=grow), others, check, stateful=True)


def map_read(draw):
    method, (dtype, inner) = draw.choice("method", ("get", "get", "find", "contains")), random_values(draw)
    load = Workload(draw, math.prod(inner), ("filled", "batches", "erased", "frozen"))
    values = random_data((load.held, *inner), dtype, draw.device)
    load.filler(ks.HashMap, values, draw.flag("grow"))()
    sorted_values = plain(values)[load.held_order]

    def ours(keys):
        result = getattr(load.container, method)(keys)
        return {"get": (result, None), "contains": (None, result)}.get(method, result)

    def peer(find, keys):
        positions, found = find(codes(keys))
        if method == "contains":
            return None, found
        return take(sorted_values, positions).where(by_rows(found, values), 0), found

    def check(result, _=False):
        found = load.numbers < load.held
        if method != "contains":
            assert_equal(plain(result[0])[found], plain(values)[load.numbers[found]], "values")
        if result[1] is not None:
            assert_equal(result[1], found, "found")

    others = {name: functools.partial(peer, find) for name, find in peers.finders(load.held_codes).items()}
    others |= peers.in_cuco(load, values, cuco.Map.get, lambda _, got: check((got, codes(got) != -1)), writes=False)
    return Job((load.keys,), ours, others, check, stateful=True)


def map_erase(draw):
    """Peers only mark the erased entries."""
    dtype, inner = random_values(draw)
    load = Workload(draw, math.prod(inner), ("filled", "batches", "erased"))
    values = random_data((load.held, *inner), dtype, draw.device)
    fill = load.filler(ks.HashMap, values)
    alive = torch.ones(load.held + 1, dtype=torch.bool, device=draw.device)

    def peer(find, keys):
        positions, found = find(codes(keys))
        return alive.index_fill_(0, positions.where(found, load.held).long(), False)[:-1]

    def check(result, ours):
        expected = torch.ones(load.universe, dtype=torch.bool, device=draw.device).index_fill_(0, load.numbers, False)
        if ours:
            assert_equal(load.container.contains(load.held_keys), expected[: load.held], "keys left")
        else:
            assert_equal(result, expected[load.held_order], "keys left")

    finders = peers.finders(load.held_codes)
    others = {name: Way(functools.partial(peer, find), lambda: alive.fill_(True)) for name, find in finders.items()}
    others |= peers.in_cuco(
        load,
        values,
        cuco.Map.erase,
        lambda table, _: check(codes(table.get(load.held_keys))[load.held_order] != -1, False),
    )
    return Job((load.keys,), Way(lambda keys: load.container.erase(keys), fill), others, check, stateful=True)


def indexer_insert(draw):
    load = Workload(draw, history=(None, None, "filled", "batches"))
    (mask, masked), grow, return_new = load.mask(), draw.flag("grow", 0.4), draw.flag("return_new", 0.25)
    fill, finders = load.filler(ks.Indexer, grow=grow), peers.finders(load.held_codes)

    def ours(keys):
        result = load.container.insert(keys, mask=mask, return_new=return_new)
        return result if return_new else (result, None)

    def peer(name, factorize, keys):
        """Leaves the new codes unmerged with the old, which a later call would have to pay for."""
        batch = masked(codes(keys))
        if load.held:
            positions, found = finders.get(name, finders["torch.searchsorted"])(batch)
            ids, missing = load.held_order[positions], (~found).nonzero()[:, 0]
            batch = batch[missing]
        distinct, new_ids = factorize(batch)
        first = first_positions(new_ids, len(distinct)) if return_new else None
        return ids.index_copy_(0, missing, new_ids.long() + load.held) if load.held else new_ids, first

    def check(result, ours):
        numbers = joined(torch.arange(load.held, device=draw.device), masked(load.numbers))
        first = first_positions(numbers, load.universe)[numbers]
        expected, new = first.unique(return_inverse=True)[1], first == torch.arange(len(first), device=draw.device)
        if ours:
            assert_equal(masked(result[0]), expected[load.held :], "ids")
            if return_new:
                assert_equal(masked(result[1]), new[load.held :], "new")
        else:
            first = [first_positions(ids, load.universe)[ids] for ids in (result[0], expected[load.held :])]
            assert_equal(*first, "the first position of each id")

    others = {name: functools.partial(peer, name, way) for name, way in peers.factorizers(draw.on_cpu).items()}
    if not (load.held or grow or mask is not None):
        no_ids = torch.empty(0, dtype=torch.int32, device=draw.device)
        others |= peers.in_cuco(load, no_ids, cuco.Map.number, lambda _, ids: check((ids, None), False))
    return Job((load.keys,), Way(ours, fill, waits=grow), others, check, stateful=True)


def indexer_lookup(draw):
    load = Workload(draw, history=("filled", "batches", "frozen"))
    load.filler(ks.Indexer, grow=draw.flag("grow"))()

    def peer(find, keys):
        positions, found = find(codes(keys))
        return load.held_order[positions].where(found, -1)

    def check(result, _):
        assert_equal(result, load.numbers.where(load.numbers < load.held, -1), "ids")

    others = {name: functools.partial(peer, find) for name, find in peers.finders(load.held_codes).items()}
    ids = torch.arange(load.held, dtype=torch.int32, device=draw.device)
    others |= peers.in_cuco(load, ids, cuco.Map.get, check=lambda _, got: check(got, False), writes=False)
    return Job((load.keys,), load.container.lookup, others, check, stateful=True)


def indexer_decode(draw):
    load = Workload(draw, history=("filled", "batches", "frozen"))
    load.filler(ks.Indexer, grow=draw.flag("grow"))()
    ids = load.numbers % load.held

    def check(result, _):
        assert_equal(codes(result), codes(load.keys_of(ids)), "keys")

    return Job((ids,), load.container.decode, {"a gather": lambda ids: take(load.held_keys, ids)}, check, stateful=True)


OPERATIONS = (*[unique] * 4, *[map_insert] * 6, *[map_read] * 3, map_erase, map_erase)
OPERATIONS += (*[indexer_insert] * 3, indexer_lookup, indexer_decode, evicting_insert, evicting_insert)
