"""A full `Indexer` that evicts, against an `OrderedDict` on the CPU, and `IdEmbedding` against `nn.EmbeddingBag`.

A GPU time is the mean over a stream of `TURNOVERS` times the capacity, so it includes every refill of the queue of
victims. HierarchicalKV is in no package index, and so is not timed here.
"""

import collections
import functools
import time

import numpy as np
import torch

import keysift as ks
from benchmarks import harness
from benchmarks.harness import OURS, Case, Result
from benchmarks.keys import scramble, zipf_numbers

TURNOVERS = 2


class Stream:
    """Draws batches for an indexer, which it fills first. The keys that are not new are ones that the indexer holds."""

    def __init__(self, rows, evict, new_share, zipf=False, device="cuda"):
        self.indexer = ks.Indexer(rows, key_dtype=torch.int64, device=device, evict=evict)
        self.evict, self.new_share, self.zipf, self.device, self.used = evict, new_share, zipf, device, rows
        for numbers in torch.arange(rows, device=device).chunk(64):
            self.indexer.insert(scramble(numbers))

    def draw(self, batches, n):
        rows, device, total = self.indexer.capacity, self.device, batches * n
        if self.zipf:
            fresh = zipf_numbers(total, device) + torch.arange(total, device=device) // n * total
            ids = zipf_numbers(total, device) * 2654435761 % rows
        else:
            fresh, ids = torch.arange(total, device=device), torch.randint(rows, (total,), device=device)
        is_new, fresh = torch.rand(total, device=device) < self.new_share, scramble(self.used + fresh)
        self.used += batches * total
        return torch.where(is_new, fresh, self.indexer.decode(ids)).view(batches, n)

    def check(self, keys):
        """The new keys of one more batch must take the ids that come first when all rows are sorted by usage."""
        indexer, rows = self.indexer, self.indexer.capacity
        every_id, known = torch.arange(rows, device=self.device), indexer.lookup(keys)
        last_used, uses = indexer.usage(every_id)
        order = last_used + (self.evict == "lfu") * uses * (indexer.clock + 1)
        order[known[known >= 0]] = 2**62
        ids, new = indexer.insert(keys, return_new=True)
        assert torch.equal(ids[new], order.argsort(stable=True)[: int(new.sum())])
        assert torch.equal(indexer.decode(ids), keys) and torch.equal(indexer.lookup(indexer.keys()), every_id)


def insert_on_gpu(rows, n, new_share, evict="lru", zipf=False, warm_up=1):
    """Batches are drawn in chunks, between the timed replays of a graph that inserts one chunk."""
    stream, batches = Stream(rows, evict, new_share, zipf), max(1, rows // 16 // n)
    chunk, graph = stream.draw(batches, n), torch.cuda.CUDAGraph()
    stream.indexer.insert(chunk[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="relaxed")
        for keys in chunk:
            stream.indexer.insert(keys)
        graph.capture_end()
    chunks = 1 if harness.run.check_only else rows // chunk.numel()
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range((warm_up + TURNOVERS) * chunks)]
    for start, end in events:
        chunk.copy_(stream.draw(batches, n))
        torch.cuda._sleep(100_000)  # The host queues the replay meanwhile.
        start.record()
        graph.replay()
        end.record()
    stream.check(stream.draw(1, n)[0])
    mean = np.mean([start.elapsed_time(end) for start, end in events[warm_up * chunks :]]) * 1e3 / batches
    return Result({OURS: float(mean)}, notes={"bytes a row": round(stream.indexer.nbytes / rows, 1)})


def insert_on_cpu(rows, n, new_share):
    stream = Stream(rows, "lru", new_share, device="cpu")
    stream.indexer.insert(stream.draw(1, n)[0].numpy())  # The first eviction compiles a kernel.
    cache = collections.OrderedDict(zip(stream.indexer.keys().tolist(), range(rows), strict=True))
    batches, ours = [], 0.0
    for _ in range(2 if harness.run.check_only else rows // n):
        batches.append(stream.draw(1, n)[0].numpy())
        start = time.perf_counter()
        stream.indexer.insert(batches[-1])
        ours += time.perf_counter() - start
    stream.check(stream.draw(1, n)[0])

    def ordered_dict():
        lists = [batch.tolist() for batch in batches]
        start, get, move_to_end, popitem = time.perf_counter(), cache.get, cache.move_to_end, cache.popitem
        for keys in lists:
            ids = []
            for key in keys:
                if (id := get(key)) is None:
                    id = cache[key] = popitem(False)[1]
                else:
                    move_to_end(key)
                ids.append(id)
        elapsed = time.perf_counter() - start
        assert ids == [cache[key] for key in keys] and len(cache) == rows
        return elapsed * 1e6 / len(batches)

    return Result({OURS: ours * 1e6 / len(batches)}, "wall").beside("OrderedDict", ordered_dict)


def training_step(rows, bags, length, dim, sparse):
    """Times forward, backward and step, with a tenth of the ids new. The peer is given the rows ready-made."""
    stream, batches = Stream(rows, "lru", 0.1), 1 if harness.run.check_only else 8
    with torch.device("cuda"):
        ours = ks.nn.IdEmbedding(rows, dim, mode="sum", sparse=sparse)
        plain = torch.nn.EmbeddingBag(rows + 1, dim, mode="sum", sparse=sparse, padding_idx=rows)
    ours(stream.indexer.keys()[:, None], now=0)
    stream.indexer, ids = ours.lookup.indexer, torch.empty((batches, bags, length), dtype=torch.int64, device="cuda")

    def time_of(module, inputs, before=None):
        optimizer = (
            torch.optim.SparseAdam(module.parameters()) if sparse else torch.optim.Adam(module.parameters(), fused=True)
        )
        if module is ours:
            ours.track(optimizer)

        def steps():
            for batch in inputs:
                optimizer.zero_grad()
                module(batch).square().sum().backward()
                optimizer.step()

        return harness.wall_time(steps, before=before, budget=0.05) / batches

    result = Result(
        {OURS: time_of(ours, ids, lambda: ids.copy_(stream.draw(batches, bags * length).view_as(ids)))}, "wall"
    )
    ready = ours.lookup.eval()(ids)
    plain.weight.data.copy_(ours.weight)
    assert torch.equal(ours.eval()(ids[-1]), plain(ready[-1])) and (batches == 1 or ready[-1].max() < rows)
    return result.beside("nn.EmbeddingBag", time_of, plain, ready)


def cases():
    bind, shares = functools.partial, {"10% new": 0.1, "all new": 1.0}
    for power in 16, 20:
        for name, share in shares.items():
            measure = bind(insert_on_gpu, n=2**power, new_share=share)
            yield Case(f"LRU 2^{power} keys, {name}, 2^26 rows", bind(measure, 2**26))
            yield Case(f"LRU 2^{power} keys, {name}, 2^24 rows", bind(measure, 2**24))
            yield Case(f"LRU 2^{power} Zipf keys, {name}, 2^26 rows", bind(measure, 2**26, zipf=True))
            yield Case(f"LFU 2^{power} keys, {name}, 2^26 rows", bind(measure, 2**26, evict="lfu"))
    yield Case(
        "LRU 2^20 keys, all new, 2^24 rows, after 10 turnovers", bind(insert_on_gpu, 2**24, 2**20, 1, warm_up=10)
    )
    for name, sparse in ("SparseAdam", True), ("fused Adam", False):
        yield Case(
            f"training step, 4,096 bags of 16, 2^22 × 64, {name}", bind(training_step, 2**22, 4096, 16, 64, sparse)
        )
    for name, share in shares.items():
        yield Case(f"LRU 8,192 keys, {name}, 2^19 rows", bind(insert_on_cpu, 2**19, 8192, share), "cpu", True)
