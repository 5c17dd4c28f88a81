"""The priority queue: a step pushes a batch of float32 keys with 16-byte values, and pops as many.

"Rising" keys fall anywhere among those held, whose front moves on, as in A* or an event simulation: every entry
passes through the whole queue. "Random" keys come from one fixed range, so the queue soon holds the worst, and most
new entries leave in the step that brought them.
"""

import functools
import heapq
import itertools
import time

import torch

import keysift as ks
from benchmarks.harness import OURS, Case, Result, as_rows, cpu_cases, event_time, gpu_time, run, wall_time

STEPS = 10_000
STEPS_IN_GRAPH = 100


def make_keys(pattern, held, batch, steps, device):
    """The keys to begin with, already in their steady state if they rise, and `[steps, batch]` to push."""
    first, pushed = torch.rand(held, device=device), torch.rand(steps, batch, device=device)
    if pattern == "rising":
        first = 1 - first.sqrt()
        pushed += torch.arange(steps, device=device)[:, None] * (batch / (2 * held))
    return first, pushed


def values_for(keys):
    """Four words that tell which key they came with."""
    return keys.view(torch.int32)[..., None] + torch.arange(4, dtype=torch.int32, device=keys.device)


def checksum(keys):
    return keys.view(torch.int32).sum(dtype=torch.int64)


def expected_pops(first, pushed):
    """The keys that each step must pop, by sorting."""
    batch, front = pushed.shape[1], first.sort().values[: pushed.numel()]
    for keys in pushed:
        best, front = torch.cat([front, keys]).sort().values.tensor_split([batch])
        yield best


def filled_queue(first, capacity):
    queue = ks.PriorityQueue(capacity, grow=False)
    queue.push(first, values_for(first))
    return queue


def our_step_time(pattern, held, batch):
    """The mean over many steps, so that the rare large merges count in full; and the bytes for each entry."""
    steps, in_graph = (STEPS, STEPS_IN_GRAPH) if batch < 10**5 else (160, 8)
    steps = 2 * in_graph if run.check_only else steps
    first, pushed = make_keys(pattern, held, batch, steps, "cuda")
    queue = filled_queue(first, held + batch)
    keys = pushed[:in_graph].clone()
    values = values_for(keys)
    queue.peek(batch)
    graph, popped = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for step in range(in_graph):
            queue.push(keys[step], values[step])
            popped.append(queue.pop(batch))

    balance, events = checksum(first) + checksum(pushed), []
    for replay, part in enumerate(pushed.split(in_graph)):
        keys.copy_(part)
        values.copy_(values_for(part))
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        graph.replay()
        events[-1][1].record()
        popped_keys = torch.stack([each.keys for each in popped])
        balance -= checksum(popped_keys)
        if replay == 0:
            assert torch.equal(popped_keys, torch.stack(list(expected_pops(first, part))))
            assert torch.equal(torch.stack([each.values for each in popped]), values_for(popped_keys))
    rest = queue.peek(held)
    assert len(queue) == held and balance == checksum(rest.keys) and not queue.overflowed
    assert (rest.keys.diff() >= 0).all() and rest.keys[0] >= popped_keys[-1, -1]
    assert torch.equal(rest.values, values_for(rest.keys))
    return sum(start.elapsed_time(end) for start, end in events) * 1e3 / steps, queue.nbytes / held


def pool_step_time(pattern, held, batch):
    """PyTorch's best: the entries lie in no order, `topk` finds the least, and the next batch takes their places."""
    first, pushed = make_keys(pattern, held, batch, 2, "cuda")
    keys = torch.cat([first, pushed[0]])
    values, free = values_for(keys), torch.arange(held, held + batch, device="cuda")

    def step(new_keys, new_values):
        keys[free] = new_keys
        values.view(torch.complex128)[:, 0][free] = new_values.view(torch.complex128)[:, 0]
        best, places = keys.topk(batch, largest=False)
        free.copy_(places)
        return best, as_rows(values, places)

    for new_keys, expected in zip(pushed, expected_pops(first, pushed), strict=True):
        assert all(map(torch.equal, step(new_keys, values_for(new_keys)), (expected, values_for(expected))))
    return gpu_time(functools.partial(step, pushed[-1], values_for(pushed[-1])))


def against_topk(pattern, batch):
    ours, nbytes = our_step_time(pattern, 10**7, batch)
    result = Result({OURS: ours}, notes={"bytes an entry": round(nbytes, 1)})
    return result.beside("torch.topk over all", pool_step_time, pattern, 10**7, batch)


def pair_step(batch):
    """Pairs of int32 against int64 keys of the same order and bits."""
    first, pushed = (keys.view(torch.int32) for keys in make_keys("rising", 10**6, batch, STEPS_IN_GRAPH, "cuda"))

    def step_time(as_keys, **options):
        queue, held, batches = ks.PriorityQueue(10**6 + batch, grow=False, **options), as_keys(first), as_keys(pushed)

        def refill():
            queue.clear()
            queue.push(held, first)

        refill()
        queue.peek(batch)
        queue.push(batches[0], pushed[0])
        assert torch.equal(queue.pop(batch).values, next(expected_pops(first, pushed)))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for keys, values in zip(batches, pushed, strict=True):
                queue.push(keys, values)
                queue.pop(batch)
        return event_time(graph.replay, before=refill) / STEPS_IN_GRAPH

    pairs = step_time(lambda keys: torch.stack([keys >> 16, keys & 0xFFFF], -1), key_shape=(2,))
    wide = step_time(lambda keys: keys.long() >> 16 << 32 | keys & 0xFFFF)
    return Result({OURS: pairs}, notes={"with int64 keys": round(wide, 1), "ratio": round(pairs / wide, 2)})


def long_push_into_beam(width, n):
    keys, positions = torch.rand(n, device="cuda"), torch.arange(n, device="cuda")
    queue = ks.PriorityQueue(width, grow=False)
    queue.push(keys, positions)
    assert torch.equal(queue.peek(width).values, keys.sort(stable=True).indices[:width])
    result = Result({OURS: event_time(lambda: queue.push(keys, positions), before=queue.clear)})
    return result.beside("torch.topk", event_time, lambda: keys.topk(width, largest=False))


def against_a_small_queue(pattern, batch):
    large, small = (our_step_time(pattern, held, batch)[0] for held in (10**8, 10**6))
    return Result({OURS: large}, notes={"with 1e6 held": round(small, 1), "ratio": round(large / small, 2)})


def stepper(device, held, batch, steps):
    """Keys, and a function that takes the next of their steps through eager calls, of which one is checked."""
    first, pushed = make_keys("rising", held, batch, steps, device)
    queue = filled_queue(first, held + batch)
    batches = itertools.cycle(list(zip(pushed, values_for(pushed), strict=True)))

    def step():
        queue.push(*next(batches))
        return queue.pop(batch)

    best = step()
    assert torch.equal(best.keys, next(expected_pops(first, pushed[:1])))
    assert torch.equal(best.values, values_for(best.keys))
    return first, pushed, step


def eager_step(batch):
    return Result({OURS: wall_time(stepper("cuda", 10**7, batch, 4001)[2], repeats=1000, budget=0)}, "wall")


def full_beam(width, batch):
    first, pushed = make_keys("random", width, batch, STEPS_IN_GRAPH, "cuda")
    queue, values = filled_queue(first, width), values_for(pushed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(STEPS_IN_GRAPH):
            queue.push(pushed[step], values[step])
    graph.replay()
    assert torch.equal(queue.peek(width).keys, torch.cat([first, pushed.flatten()]).sort().values[:width])
    return Result({OURS: event_time(graph.replay) / STEPS_IN_GRAPH})


def push_and_pop_all(n):
    keys = torch.rand(n, device="cuda")
    queue, values = ks.PriorityQueue(n, grow=False), values_for(keys)

    def ours():
        queue.push(keys, values)
        return queue.pop(n)[:2]

    def sort():
        in_order, order = keys.sort(stable=True)
        return in_order, as_rows(values, order)

    assert all(map(torch.equal, ours(), sort()))
    return Result({OURS: event_time(ours)}).beside("torch.sort + gather", event_time, sort)


def long_push(n):
    """The values are 8-byte positions, which are what a sort carries along."""
    keys, positions, queue = (
        torch.rand(n, device="cuda"),
        torch.arange(n, device="cuda"),
        ks.PriorityQueue(n, grow=False),
    )
    queue.push(keys, positions)
    assert all(map(torch.equal, queue.peek(n)[:2], keys.sort(stable=True)))
    result = Result({OURS: event_time(lambda: queue.push(keys, positions), before=queue.clear)})
    return result.beside("torch.sort", event_time, lambda: keys.sort(stable=True))


def heapq_step_time(first, pushed):
    """heapq is not charged for making its tuples."""
    payload, arrivals = bytes(16), itertools.count()
    heap, *batches = ([(key, next(arrivals), payload) for key in keys.tolist()] for keys in (first, *pushed))
    heapq.heapify(heap)
    start = time.perf_counter()
    for entries in batches:
        for entry in entries:
            heapq.heappush(heap, entry)
        popped = [heapq.heappop(heap) for _ in entries]
    seconds = time.perf_counter() - start
    assert [entry[0] for entry in popped] == list(expected_pops(first, pushed))[-1].tolist()
    return seconds * 1e6 / len(batches)


def against_heapq(held, batch):
    """Our steps are enough to include the largest merge."""
    steps = held // batch
    first, pushed, step = stepper("cpu", held, batch, 4 * steps + 1)
    result = Result({OURS: wall_time(step, repeats=steps, budget=0)}, "wall")
    return result.beside("heapq", heapq_step_time, first, pushed[:10])


def cases():
    bind = functools.partial
    for pattern, batch in itertools.product(("rising", "random"), (4096, 16384)):
        name = f"push + pop {batch:,} {pattern} keys"
        yield Case(f"{name}, 1e7 held", bind(against_topk, pattern, batch))
        yield Case(f"{name}, 1e8 held", bind(against_a_small_queue, pattern, batch))
    yield Case("push + pop 2^20 rising keys, 1e7 held", bind(against_topk, "rising", 2**20))
    yield Case("eager push + pop 4,096 rising keys, 1e7 held", bind(eager_step, 4096))
    yield Case("push 16,384 into a full beam of 1e5", bind(full_beam, 10**5, 16384))
    yield Case("push + pop 4,096 pairs, 1e6 held", bind(pair_step, 4096))
    yield Case("push 1e7 into an empty beam of 1,000", bind(long_push_into_beam, 1000, 10**7))
    for power in 5, 6, 7:
        yield Case(f"one push of 1e{power} keys, 8-byte values", bind(long_push, 10**power))
    yield Case("push 1e7 at once, then pop them all", bind(push_and_pop_all, 10**7))
    yield from cpu_cases("push + pop 4,096 rising keys, 1e6 held", bind(against_heapq, 10**6, 4096))
