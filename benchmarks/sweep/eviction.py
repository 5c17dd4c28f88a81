"""A full indexer that evicts."""

import functools

import torch

import keysift as ks
from benchmarks.sweep import hashing_peers as peers
from benchmarks.sweep.cases import Job, Way
from benchmarks.sweep.hashing_keys import Workload
from benchmarks.sweep.hashing_peers import codes, first_positions
from benchmarks.sweep.tensors import assert_equal


def evicting_insert(draw):
    """The call is the first to evict, so it pays for a whole refill. Peers choose victims, but update no table."""
    load, evict = Workload(draw, history=("batches",)), draw.choice("evict", ("lru", "lru", "lfu"))
    (mask, masked), held, details = load.mask(), load.held, draw.flag("return_evicted", 0.3)
    indexer = ks.Indexer(held, key_dtype=load.dtype, key_shape=load.shape, device=draw.device, evict=evict)

    def fill():
        indexer.clear()
        for keys in *load.held_keys.chunk(7), load.keys_of(torch.arange(0, held, 3, device=draw.device)):
            indexer.insert(keys)

    fill()
    last_used, uses = indexer.usage(torch.arange(held, device=draw.device))
    order = (last_used + (evict == "lfu") * 16 * uses) * held + torch.arange(held, device=draw.device)

    def ids_of(known, found, batch, factorize):
        missing = (~found).nonzero()[:, 0]
        distinct, numbers = factorize(batch[missing])
        ranks = first_positions(numbers, len(distinct)).argsort().argsort()[numbers.long()]
        best, victims = order.index_fill(0, known[found], 2**62).topk(min(held, len(distinct)), largest=False)
        victims = torch.cat([victims.where(best < 2**62, -1), victims.new_full((1,), -1)])
        return known.index_copy(0, missing, victims[ranks.clamp(max=len(victims) - 1)])

    def peer(find, factorize, keys):
        positions, found = find(batch := masked(codes(keys)))
        return ids_of(load.held_order[positions], found, batch, factorize)

    def ours(keys):
        result = indexer.insert(keys, mask=mask, return_evicted=details)
        return result[0] if details else result

    def check(result, ours):
        numbers = masked(load.numbers)
        expected = ids_of(numbers, numbers < held, numbers, functools.partial(torch.unique, return_inverse=True))
        assert_equal(masked(result) if ours else result, expected, "ids")

    finders, factorizers = peers.finders(load.held_codes), peers.factorizers(draw.on_cpu)
    others = {
        f"{name} and torch.topk": functools.partial(peer, finders.get(name, finders["torch.searchsorted"]), way)
        for name, way in factorizers.items()
    }
    return Job((load.keys,), Way(ours, fill), others, check, stateful=True)
