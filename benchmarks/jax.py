"""JAX: wall time under `jit`, against xtructure and JAX's own functions."""

import functools
import statistics

import numpy as np
import torch

import keysift as ks
from benchmarks import jax_loops
from benchmarks.harness import LIMIT, OURS, Case, Result, attempt, need, run, wall_time
from benchmarks.jax_loops import load_jax, to_jax

ONE_CALL = "one call with leading axes"


def jit_times(functions, inputs, check, notes=None):
    """Calls `check(name, leaves)` on each result. The host's speed drifts, so the contestants take short turns."""
    jax = load_jax()

    def checked(name):
        compiled = jax.jit(functions[name])
        check(name, jax.tree.leaves(compiled(*inputs)))
        return compiled

    def turn(function):
        return wall_time(lambda: jax.block_until_ready(function(*inputs)), budget=0.01)

    compiled = {name: attempt(name, functools.partial(checked, name)) for name in functions if name != OURS}
    compiled = {OURS: checked(OURS), **compiled}
    turns = [{name: turn(f) for name, f in compiled.items() if f} for _ in range(1 if run.check_only else 7)]
    times = {name: function and statistics.median(turn[name] for turn in turns) for name, function in compiled.items()}
    return Result(times, "wall", notes or {})


def equal_to(expected):
    def check(name, leaves):
        for leaf, wanted in zip(leaves, expected, strict=True):
            assert name == LIMIT or np.array_equal(leaf, wanted.cpu())

    return check


def peer_merge():
    """Imports xtructure at once: under `jit`, its constants would become tracers."""
    load_jax()
    module = functools.partial(need, "xtructure.bgpq.merge_split")
    attempt("xtructure", module)
    return lambda a, b: module().merge_arrays_parallel(a, b)


def concatenate(a, b):
    """Under `jit` this is a merge's limit: the same dispatch, allocations and bytes moved, with nothing to compute."""
    jax = load_jax()
    return jax.tree.map(lambda *pair: jax.numpy.concatenate(pair), a, b)


def sort_both(a, b):
    jax = load_jax()
    return jax.lax.sort_key_val(concatenate(a, b), jax.numpy.arange(len(a) + len(b)))


def merge(n):
    keys = torch.rand(2, n, device="cuda").sort().values
    inputs, expected = [to_jax(half) for half in keys], keys.flatten().sort(stable=True)

    def limit(a, b):
        return concatenate(a, b), load_jax().numpy.arange(2 * n)

    functions = {OURS: ks.merge, "xtructure": peer_merge(), "lax.sort": sort_both, LIMIT: limit}
    return jit_times(functions, inputs, equal_to(expected))


def merge_by_key(n):
    """xtructure 0.1.1 merges the keys and then gathers the values, as its queue does."""
    keys = torch.rand(2, n, device="cuda").sort().values
    kinds = ((16,), torch.uint8), ((), torch.float32), ((3,), torch.int16)
    leaves = [torch.randint(99, (2, n, *shape), dtype=dtype, device="cuda") for shape, dtype in kinds]
    merged, index = keys.flatten().sort(stable=True)
    expected = [merged, *(leaf.flatten(0, 1)[index] for leaf in leaves)]
    inputs = [part for i in (0, 1) for part in (to_jax(keys[i]), [to_jax(leaf[i]) for leaf in leaves])]

    def then_gather(merge, a, a_values, b, b_values):
        merged, index = merge(a, b)
        return merged, [leaf[index] for leaf in concatenate(a_values, b_values)]

    functions = {
        OURS: ks.merge_by_key,
        "xtructure": functools.partial(then_gather, peer_merge()),
        "lax.sort": functools.partial(then_gather, sort_both),
        LIMIT: lambda a, a_values, b, b_values: concatenate((a, a_values), (b, b_values)),
    }
    return jit_times(functions, inputs, equal_to(expected))


def vmap_of_topk(rows, length, k):
    jax, scores = load_jax(), torch.randn(rows, length, device="cuda")
    ours, expected = (
        functools.partial(ks.topk, k=k),
        [array[:, :k] for array in scores.sort(descending=True, stable=True)],
    )
    functions = {OURS: jax.vmap(ours), "lax.top_k": lambda scores: jax.lax.top_k(scores, k), LIMIT: ours}
    return jit_times(functions, [to_jax(scores)], equal_to(expected), {LIMIT: ONE_CALL})


def vmap_of_sampling(rows, vocab):
    jax = load_jax()
    inputs = to_jax(torch.randn(rows, vocab, device="cuda")), jax.numpy.arange(rows)

    def ours(logits, seed):
        return ks.sample_logits(logits, seed=seed)

    def theirs(logits, seeds):
        return jax.vmap(jax.random.categorical)(jax.vmap(jax.random.key)(seeds), logits)

    def check(name, leaves):
        # Under the softmax of standard normal logits, the drawn token's logit has the mean 1 and the variance 1.
        assert abs(inputs[0][jax.numpy.arange(rows), leaves[0]].mean() - 1) < 5 / rows**0.5
        assert name != OURS or np.array_equal(leaves[0], ours(*inputs))

    functions = {OURS: jax.vmap(ours), "random.categorical": theirs, LIMIT: ours}
    return jit_times(functions, inputs, check, {LIMIT: ONE_CALL})


def vmap_of_merge(rows, n):
    keys = torch.rand(2, rows, n, device="cuda").sort().values
    expected = torch.cat(tuple(keys), -1).sort(stable=True)
    functions = {OURS: load_jax().vmap(ks.merge), LIMIT: ks.merge}
    return jit_times(functions, [to_jax(half) for half in keys], equal_to(expected), {LIMIT: ONE_CALL})


def vmap_of_segment_topk(graphs, rows, degree, k):
    """Each graph has its own `row_ptr`. The one call gets them joined, which costs it nothing."""
    jax, edges = load_jax(), rows * degree
    row_ptr = torch.randint(edges, (graphs, rows + 1), dtype=torch.int32, device="cuda").sort().values
    row_ptr[:, 0], row_ptr[:, -1] = 0, edges
    starts = edges * torch.arange(graphs, dtype=torch.int32, device="cuda")[:, None]
    joined = torch.cat([(row_ptr[:, :-1] + starts).flatten(), starts[-1] + edges])
    scores = torch.randn(graphs, edges, device="cuda")
    expected = ks.segment_topk(joined.cpu(), scores.cpu().flatten(), k).values

    def check(name, leaves):
        assert np.array_equal(leaves[0].reshape(-1, k), expected)

    functions = {
        OURS: lambda row_ptr, scores, _: jax.vmap(functools.partial(ks.segment_topk, k=k))(row_ptr, scores),
        LIMIT: lambda _, scores, joined: ks.segment_topk(joined, scores.ravel(), k),
    }
    return jit_times(functions, [*map(to_jax, (row_ptr, scores, joined))], check, {LIMIT: "one call on one graph"})


def cases():
    bind = functools.partial
    for power in 13, 24:
        yield Case(f"merge 2 × 2^{power}", bind(merge, 2**power))
    yield Case("merge_by_key 2 × 2^20, three leaves", bind(merge_by_key, 2**20))
    yield Case("vmap of topk, 4,096 × 64, k=4", bind(vmap_of_topk, 4096, 64, 4))
    yield Case("vmap of sample_logits, 256 × 128,256", bind(vmap_of_sampling, 256, 128_256))
    yield Case("vmap of merge, 256 × 2 × 16,384", bind(vmap_of_merge, 256, 16384))
    yield Case("vmap of segment_topk, 64 graphs of 16,384 rows, k=4", bind(vmap_of_segment_topk, 64, 16384, 32, 4))
    yield from jax_loops.cases()
