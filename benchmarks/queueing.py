"""The priority queue: a step pushes a batch of float32 keys with 16-byte values, and pops as many.

"Rising" keys fall anywhere among those held, whose front moves on, as in A* or an event simulation: every entry
passes through the whole queue. "Random" keys come from one fixed range, so the queue soon holds the worst, and most
new entries leave in the step that brought them.
"""

import functools
import heapq
import itertools
import os
import time

import numpy as np
import torch

import keysift as ks
from benchmarks.harness import OURS, Case, Result, event_time, peer, wall_time
from keysift.runtime import cache

STEPS = 10_000
STEPS_IN_GRAPH = 100
PEER_STEPS = 20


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
    """The mean over `STEPS` steps, so that the rare large merges count in full; and the bytes for each entry."""
    first, pushed = make_keys(pattern, held, batch, STEPS, "cuda")
    queue = filled_queue(first, held + batch)
    keys = pushed[:STEPS_IN_GRAPH].clone()
    values = values_for(keys)
    queue.peek(batch)
    graph, popped = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for step in range(STEPS_IN_GRAPH):
            queue.push(keys[step], values[step])
            popped.append(queue.pop(batch))

    balance, events = checksum(first) + checksum(pushed), []
    for replay, part in enumerate(pushed.split(STEPS_IN_GRAPH)):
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
    return sum(start.elapsed_time(end) for start, end in events) * 1e3 / STEPS, queue.nbytes / held


@functools.cache
def load_jax():
    """JAX, set to leave the GPU's memory to others and to keep what it compiles; or `None`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax := peer("jax"):
        jax.config.update("jax_compilation_cache_dir", str(cache.folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax


def to_jax(tensor):
    return load_jax().numpy.asarray(tensor.cpu().numpy())


@functools.cache
def bgpq_loop():
    """xtructure's value class, and `PEER_STEPS` steps in one compiled loop that reuses the heap's memory."""
    jax, xtructure = load_jax(), peer("xtructure")

    @xtructure.xtructure_dataclass
    class Value:
        words: xtructure.FieldDescriptor[jax.numpy.int32, (4,)]

    @functools.partial(jax.jit, donate_argnums=0)
    def run(heap, keys, words):
        def step(i, carry):
            heap, popped, value = carry[0].insert(keys[i], Value(words=words[i])).delete_mins()
            return heap, popped, value.words

        return jax.lax.fori_loop(0, PEER_STEPS, step, (heap, keys[0], words[0]))

    return Value, run


@functools.cache
def bgpq_step_time(pattern, held, batch):
    if not (jax := load_jax()) or not (xtructure := peer("xtructure")):
        return None
    value_class, run = bgpq_loop()
    nodes, loops = held // batch, 3
    first, pushed = make_keys(pattern, nodes * batch, batch, loops * PEER_STEPS, "cuda")
    expected = list(expected_pops(first, pushed))

    # Sorted keys are a heap, which saves thousands of inserts.
    heap = xtructure.BGPQ.build((nodes + 2) * batch, batch, value_class, jax.numpy.float32)
    rows = first.sort().values.reshape(nodes, batch)
    heap.key_store = heap.key_store.at[:nodes].set(to_jax(rows))
    heap.val_store = value_class(words=heap.val_store.words.at[:nodes].set(to_jax(values_for(rows))))
    heap.heap_size = jax.numpy.uint32(nodes - 1)
    times = []
    for loop, part in enumerate(pushed.split(PEER_STEPS), start=1):
        inputs = jax.block_until_ready((heap, to_jax(part), to_jax(values_for(part))))
        start = time.perf_counter()
        heap, popped, _ = jax.block_until_ready(run(*inputs))
        times.append(time.perf_counter() - start)
        assert np.array_equal(popped, expected[loop * PEER_STEPS - 1].cpu())
    return min(times) * 1e6 / PEER_STEPS


def against_bgpq(pattern, batch):
    ours, nbytes = our_step_time(pattern, 10**7, batch)
    times = {OURS: ours, "xtructure": bgpq_step_time(pattern, 10**7, batch)}
    return Result(times, notes={"bytes an entry": round(nbytes, 1)})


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
        return in_order, values[order]

    assert all(map(torch.equal, ours(), sort()))
    return Result({OURS: event_time(ours), "torch.sort": event_time(sort)})


def against_heapq(held, batch):
    """Our steps are enough to include the largest merge. heapq is not charged for making its tuples."""
    steps, peer_steps = held // batch, 10
    first, pushed, step = stepper("cpu", held, batch, 4 * steps + 1)
    ours = wall_time(step, repeats=steps, budget=0)

    payload = bytes(16)
    heap = [(key, arrival, payload) for arrival, key in enumerate(first.tolist())]
    heapq.heapify(heap)
    arrivals = itertools.count(held)
    batches = [[(key, next(arrivals), payload) for key in keys] for keys in pushed[:peer_steps].tolist()]
    start = time.perf_counter()
    for entries in batches:
        for entry in entries:
            heapq.heappush(heap, entry)
        popped = [heapq.heappop(heap) for _ in range(batch)]
    theirs = (time.perf_counter() - start) * 1e6 / peer_steps
    assert [entry[0] for entry in popped] == list(expected_pops(first, pushed[:peer_steps]))[-1].tolist()
    return Result({OURS: ours, "heapq": theirs}, "wall")


def cases():
    for pattern, batch in itertools.product(("rising", "random"), (4096, 16384)):
        name = f"push + pop {batch:,} {pattern} keys"
        yield Case(f"{name}, 1e7 held", functools.partial(against_bgpq, pattern, batch))
        yield Case(f"{name}, 1e8 held", functools.partial(against_a_small_queue, pattern, batch))
    yield Case("eager push + pop 4,096 rising keys, 1e7 held", functools.partial(eager_step, 4096))
    yield Case("push 16,384 into a full beam of 1e5", functools.partial(full_beam, 10**5, 16384))
    yield Case("push 1e7 at once, then pop them all", functools.partial(push_and_pop_all, 10**7))
    yield Case("push + pop 4,096 rising keys, 1e6 held", functools.partial(against_heapq, 10**6, 4096), "cpu")
