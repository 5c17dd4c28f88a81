"""JAX: wall time under `jit` against xtructure. Containers take their steps in a `fori_loop`, with donated state."""

import functools
import statistics
import time

import numpy as np
import torch

import keysift as ks
from benchmarks.harness import LIMIT, OURS, Case, Result, peer, wall_time
from benchmarks.queueing import bgpq_step_time, expected_pops, load_jax, make_keys, to_jax, values_for

HELD = 10**7
LOOPS = 4
QUEUE_STEPS = 200
HASH_STEPS = 50


def jit_times(functions, inputs, expected):
    """All but the limit must give what is expected. The host's speed drifts, so the contestants take short turns."""
    jax = load_jax()
    compiled = {name: jax.jit(function) for name, function in functions.items() if function}
    for name in compiled.keys() - {LIMIT}:
        for result, wanted in zip(jax.tree.leaves(compiled[name](*inputs)), expected, strict=True):
            assert np.array_equal(result, wanted.cpu())

    def turn(function):
        return wall_time(lambda: jax.block_until_ready(function(*inputs)), budget=0.01)

    turns = [{name: turn(function) for name, function in compiled.items()} for _ in range(15)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in compiled}
    return Result({name: times.get(name) for name in functions}, "wall")


def peer_merge():
    return peer("xtructure") and peer("xtructure.bgpq.merge_split").merge_arrays_parallel


def concatenate(a, b):
    """Under `jit` this is a merge's limit: the same dispatch, allocations and bytes moved, with nothing to compute."""
    jax = load_jax()
    return jax.tree.map(lambda *pair: jax.numpy.concatenate(pair), a, b)


def merge(n):
    keys = torch.rand(2, n, device="cuda").sort().values
    inputs, expected = [to_jax(half) for half in keys], keys.flatten().sort(stable=True)

    def limit(a, b):
        return concatenate(a, b), load_jax().numpy.arange(2 * n)

    return jit_times({OURS: ks.merge, "xtructure": peer_merge(), LIMIT: limit}, inputs, expected)


def merge_by_key(n):
    """xtructure 0.1.1 merges the keys and then gathers the values, as its queue does."""
    keys = torch.rand(2, n, device="cuda").sort().values
    kinds = ((16,), torch.uint8), ((), torch.float32), ((3,), torch.int16)
    leaves = [torch.randint(99, (2, n, *shape), dtype=dtype, device="cuda") for shape, dtype in kinds]
    merged, index = keys.flatten().sort(stable=True)
    expected = [merged, *(leaf.flatten(0, 1)[index] for leaf in leaves)]
    inputs = [part for i in (0, 1) for part in (to_jax(keys[i]), [to_jax(leaf[i]) for leaf in leaves])]

    def merge_and_gather(a, a_values, b, b_values):
        merged, index = peer_merge()(a, b)
        return merged, [leaf[index] for leaf in concatenate(a_values, b_values)]

    def limit(a, a_values, b, b_values):
        return concatenate((a, a_values), (b, b_values))

    functions = {OURS: ks.merge_by_key, "xtructure": peer_merge() and merge_and_gather, LIMIT: limit}
    return jit_times(functions, inputs, expected)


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
    first, pushed = make_keys("rising", held, batch, LOOPS * QUEUE_STEPS, "cuda")
    queue = ks.jax.PriorityQueue(capacity, key_dtype="float32", value_like=np.zeros(4, np.int32))
    queue = queue.push(to_jax(first), to_jax(values_for(first)))

    def check(popped):
        *_, expected = expected_pops(first, pushed[:QUEUE_STEPS])
        assert np.array_equal(popped.keys, expected.cpu()) and np.array_equal(popped.values, values_for(expected).cpu())

    loops = [(keys, values_for(keys)) for keys in pushed.split(QUEUE_STEPS)]
    return loop_time(lambda queue, keys, values: queue.push(keys, values).pop(batch), queue, loops, check)


def queue_against_bgpq(batch):
    ours = queue_step_time(HELD + batch, HELD, batch)
    return Result({OURS: ours, "xtructure": bgpq_step_time("rising", HELD, batch)}, "wall")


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
    table = ks.jax.Indexer(capacity, key_dtype="int32")
    return hash_step_time(
        lambda ix, keys: ix.insert(keys)[0], lambda ix, keys: ix.lookup(keys) >= 0, table, held, batch
    )


@functools.cache
def peer_key_class():
    xtructure = peer("xtructure")

    @xtructure.xtructure_dataclass
    class Key:
        number: xtructure.FieldDescriptor[load_jax().numpy.int32]

    return Key


def hash_against_xtructure(batch):
    capacity = HELD + LOOPS * HASH_STEPS * 16384
    times = {OURS: indexer_step_time(capacity, HELD, batch), "xtructure": None}
    if xtructure := peer("xtructure"):
        key_class = peer_key_class()
        times["xtructure"] = hash_step_time(
            lambda table, keys: table.parallel_insert(key_class(number=keys))[0],
            lambda table, keys: table.lookup_parallel(key_class(number=keys))[1],
            xtructure.HashTable.build(key_class, 1, capacity),
            HELD,
            batch,
        )
    return Result(times, "wall")


def against_a_small_capacity(step_time):
    large, small = (step_time(capacity, capacity // 10, 4096) for capacity in (10**8, 10**6))
    return Result({OURS: large}, "wall", {"at capacity 1e6": round(small, 1), "ratio": round(large / small, 2)})


def cases():
    if not (jax := load_jax()):
        return
    if torch.cuda.is_available() and jax.default_backend() == "cpu":
        print("  skipping jax: it was installed without CUDA")
        return
    for power in 13, 24:
        yield Case(f"merge 2 × 2^{power}", functools.partial(merge, 2**power))
    yield Case("merge_by_key 2 × 2^20, three leaves", functools.partial(merge_by_key, 2**20))
    for batch in 4096, 16384:
        yield Case(f"queue push + pop {batch:,}, 1e7 held", functools.partial(queue_against_bgpq, batch))
    for batch in 4096, 16384:
        yield Case(f"hash insert + lookup {batch:,}, 1e7 held", functools.partial(hash_against_xtructure, batch))
    for name, step_time in ("queue", queue_step_time), ("hash", indexer_step_time):
        yield Case(f"{name} step at capacity 1e8", functools.partial(against_a_small_capacity, step_time))
