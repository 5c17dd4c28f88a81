"""JAX's containers against xtructure's. They take their steps in a `fori_loop`, with donated state."""

import functools
import os
import statistics
import time

import numpy as np
import torch

import keysift as ks
from benchmarks.drivers import cache_folder
from benchmarks.harness import LIMIT, OURS, Absent, Case, Result, need
from benchmarks.queueing import expected_pops, make_keys, values_for

HELD = 10**7
LOOPS = 4
QUEUE_STEPS = 200
HASH_STEPS = 50
PEER_STEPS = 20


@functools.cache
def load_jax():
    """Returns JAX, set to leave the GPU's memory to others and to keep what it compiles."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = need("jax")
    jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if torch.cuda.is_available() and jax.default_backend() == "cpu":
        raise Absent("JAX was installed without CUDA")
    return jax


def to_jax(tensor):
    return load_jax().numpy.asarray(tensor.cpu().numpy())


def loop_time(step, container, loops, check):
    """The median time of `container, result = step(container, *row)`, in one loop over the rows of each of `loops`.

    The first loop compiles, and `check` gets its last result.
    """
    jax = load_jax()
    steps = len(loops[0][0])

    @functools.partial(jax.jit, donate_argnums=0)
    def run(container, *arrays):
        def body(i, carry):
            return traced(carry[0], *(array[i] for array in arrays))

        traced = jax.jit(step)
        shapes = traced.eval_shape(container, *(array[0] for array in arrays))[1]
        blank = jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype), shapes)
        return jax.lax.fori_loop(0, steps, body, (container, blank))

    times = []
    for arrays in loops:
        inputs = jax.block_until_ready((container, *map(to_jax, arrays)))
        start = time.perf_counter()
        container, result = jax.block_until_ready(run(*inputs))
        times.append(time.perf_counter() - start)
        if arrays is loops[0]:
            check(result)
    return statistics.median(times[1:]) * 1e6 / steps


def queue_step_time(capacity, held, batch):
    load_jax()
    first, pushed = make_keys("rising", held, batch, LOOPS * QUEUE_STEPS, "cuda")
    queue = ks.jax.PriorityQueue(capacity, key_dtype="float32", value_like=np.zeros(4, np.int32))
    queue = queue.push(to_jax(first), to_jax(values_for(first)))

    def check(popped):
        *_, expected = expected_pops(first, pushed[:QUEUE_STEPS])
        assert np.array_equal(popped.keys, expected.cpu()) and np.array_equal(popped.values, values_for(expected).cpu())

    loops = [(keys, values_for(keys)) for keys in pushed.split(QUEUE_STEPS)]
    return loop_time(lambda queue, keys, values: queue.push(keys, values).pop(batch), queue, loops, check)


@functools.cache
def bgpq_loop():
    """xtructure's value class, and `PEER_STEPS` steps in one compiled loop that reuses the heap's memory."""
    jax, xtructure = load_jax(), need("xtructure")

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


def bgpq_step_time(held, batch):
    jax, xtructure = load_jax(), need("xtructure")
    value_class, run = bgpq_loop()
    nodes, loops = held // batch, 3
    first, pushed = make_keys("rising", nodes * batch, batch, loops * PEER_STEPS, "cuda")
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


def queue_against_bgpq(batch):
    result = Result({OURS: queue_step_time(HELD + batch, HELD, batch)}, "wall")
    return result.beside("xtructure", bgpq_step_time, HELD, batch)


def hash_step_time(insert, contains, table, held, batch):
    """A step inserts new int32 keys, and looks up as many others, of which half are present."""

    def key(numbers):
        return (numbers * 2654435761).int()

    new = held + torch.arange(LOOPS * HASH_STEPS * batch, device="cuda").reshape(LOOPS, HASH_STEPS, batch)
    asked = torch.randint(-held, held, new.shape, device="cuda")

    def step(table, keys, queries):
        table = insert(table, keys)
        return table, contains(table, queries)

    def check(found):
        assert np.array_equal(found, (asked[0, -1] >= 0).cpu())

    table = insert(table, to_jax(key(torch.arange(held, device="cuda"))))
    return loop_time(step, table, list(zip(key(new), key(asked), strict=True)), check)


def indexer_step_time(capacity, held, batch):
    """Like xtructure's table, an indexer gives each key a number."""
    load_jax()
    table = ks.jax.Indexer(capacity, key_dtype="int32")
    return hash_step_time(
        lambda ix, keys: ix.insert(keys)[0], lambda ix, keys: ix.lookup(keys) >= 0, table, held, batch
    )


@functools.cache
def peer_key_class():
    xtructure = need("xtructure")

    @xtructure.xtructure_dataclass
    class Key:
        number: xtructure.FieldDescriptor[load_jax().numpy.int32]

    return Key


def xtructure_hash_step_time(capacity, held, batch):
    key_class = peer_key_class()
    return hash_step_time(
        lambda table, keys: table.parallel_insert(key_class(number=keys))[0],
        lambda table, keys: table.lookup_parallel(key_class(number=keys))[1],
        need("xtructure").HashTable.build(key_class, 1, capacity),
        held,
        batch,
    )


def hash_against_xtructure(batch):
    sizes = HELD + LOOPS * HASH_STEPS * 16384, HELD, batch
    return Result({OURS: indexer_step_time(*sizes)}, "wall").beside("xtructure", xtructure_hash_step_time, *sizes)


def against_a_small_capacity(step_time):
    large, small = (step_time(capacity, capacity // 10, 4096) for capacity in (10**8, 10**6))
    return Result({OURS: large}, "wall", {"at capacity 1e6": round(small, 1), "ratio": round(large / small, 2)})


def searches_under_vmap(capacity, searches=64, batch=256, steps=10):
    """A search's step numbers a batch of keys, pushes them with their ids, and pops as many."""
    jax = load_jax()
    keys = torch.randint(capacity // 2, (LOOPS, steps, searches, batch), dtype=torch.int32, device="cuda")

    def start():
        queue = ks.jax.PriorityQueue(capacity, key_dtype="int32", value_like=np.int32(0))
        return queue, ks.jax.Indexer(capacity, key_dtype="int32")

    def step(state, keys):
        indexer, ids = state[1].insert(keys)
        queue, popped = state[0].push(keys, ids).pop(batch)
        return (queue, indexer), (popped.keys, popped.values)

    def step_time(step, state, keys):
        def check(popped):
            assert np.array_equal(popped[0], keys[0, -1].sort().values.cpu()) and popped[1].min() >= 0

        return loop_time(step, state, [(loop,) for loop in keys], check)

    many = jax.tree.map(lambda leaf: jax.numpy.repeat(leaf[None], searches, 0), start())
    result = Result({OURS: step_time(jax.vmap(step), many, keys)}, "wall", {LIMIT: "one search"})
    return result.beside(LIMIT, step_time, step, start(), keys[:, :, 0])


def cases():
    bind = functools.partial
    for batch in 4096, 16384:
        yield Case(f"queue push + pop {batch:,}, 1e7 held", bind(queue_against_bgpq, batch))
    for batch in 4096, 16384:
        yield Case(f"hash insert + lookup {batch:,}, 1e7 held", bind(hash_against_xtructure, batch))
    for name, step_time in ("queue", queue_step_time), ("hash", indexer_step_time):
        yield Case(f"{name} step at capacity 1e8", bind(against_a_small_capacity, step_time))
    for power in 4, 6:
        yield Case(f"vmap of 64 searches, 256 keys a step, capacity 1e{power}", bind(searches_under_vmap, 10**power))
