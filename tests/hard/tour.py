"""A short run through every CUDA kernel, unchecked bad input included: `python -m tests.hard.tour [FAMILY...]`.

It is there for `compute-sanitizer` to watch. The other tests check the results.
"""

import sys
from unittest import mock

import numpy as np

import keysift as ks
from keysift import backends
from keysift.core.batching import BatchOptions, batched
from keysift.core.dtypes import INT32
from keysift.cuda.plan import Launch, Plan
from keysift.distributed.ops import PARTITION
from keysift.hashing.eviction.ops import RESET_ROWS
from keysift.selection.ops import ROW_TOPK, Options
from tests.backends import TorchBackend, random_values
from tests.device_code import kernels_in


def hashing(array, rng):
    keys, mask = array(rng.zipf(1.3, 3000) - 2), array(rng.random(3000) < 0.9)
    values, voxels = array(rng.random(3000), "f4"), array(rng.integers(0, 9, (3000, 3)), "i4")
    for table in ks.HashMap(), ks.HashMap(200, grow=False):
        table.insert(keys[:50], values[:50])
        table.insert(keys, values, mask=mask, return_won=True)
        table.insert(keys, values, reduce="sum")
        table.erase(keys[::3])
        table.find(keys)
        table.freeze()
        table.get(keys)
        table.items()
    large = ks.HashMap(40_000)
    for batch in rng.integers(0, 2**40, 40_000), rng.zipf(1.1, 40_000):
        large.insert(array(batch), array(batch % 99, "i4"))
    long = rng.integers(0, 2**30, 70_000)
    long[::100] = 0  # This key overflows its bin.
    for key_dtype in "i8", "i4":
        table, batch = ks.HashMap(70_000), array(long, key_dtype)
        table.insert(batch, array(long % 99, "f2"), reduce="sum")
        table.insert(batch[:3000], array(long[:3000] % 2, "f2"), reduce="min", return_won=True)
        table.erase(batch)
    ks.Indexer(70_000).insert(array(rng.permutation(70_000)))
    ks.unique(array(long), return_inverse=True, return_counts=True)
    vectors = ks.HashMap(key_shape=(3,))
    vectors.insert(voxels, voxels, reduce="min")
    ks.HashMap().insert(keys, array(rng.random((3000, 40)), "f2"), reduce="sum")
    with mock.patch.object(type(backends.backend_of(keys, "keys")), "is_deterministic", return_value=True):
        ks.HashMap().insert(keys, values, reduce="sum")
    vectors.erase(voxels[::2])
    indexer = ks.Indexer()
    indexer.insert(keys, return_new=True)
    indexer.decode(keys)
    ks.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    eviction(array, rng)


def eviction(array, rng):
    for evict, key_shape in ("lru", (3,)), ("lfu", ()):
        cache = ks.Indexer(2000, key_shape=key_shape, evict=evict, min_idle=2)
        for n in 3000, 0, 300, 300, 300, 9000, 300:
            keys = array(rng.integers(0, 20 if key_shape else 8000, (n, *key_shape)))
            cache.insert(keys, mask=array(rng.random(n) < 0.9), return_new=True, return_evicted=True)
        cache.halve_uses()
        cache.usage(array(rng.integers(-(2**40), 2**40, 99) >> rng.integers(0, 40, 99)))
        cache.clear()
    matrix, rows = array(np.zeros((50, 67), "f2")), array(rng.permutation(50))
    backends.backend_of(matrix, "matrix").update(RESET_ROWS, [matrix], (rows, rows > 9, rows), (), (0.5, 1))


def merging(array, rng):
    for shape in (140_001,), (40, 301):
        unsorted = random_values(rng, shape, "f4")
        for keys in map(array, (np.sort(unsorted), unsorted)):
            ks.merge(keys[1:], keys[:-1], check=False)
    keys = array(np.sort(rng.random(9001)), "f4")
    ks.merge(keys[1:], keys, return_index=False, check=True)
    leaves = [array(random_values(rng, (9001, width), "u1")) for width in (1, 6, 4, 8, 80)]
    for side in keys, array(rng.random(9001), "f4"):
        ks.merge_by_key(side, leaves, side, leaves, check=False)


def queueing(array, rng):
    for queue in ks.PriorityQueue(), ks.PriorityQueue(5000, grow=False):
        for n in 7, 3000, 40_000, 500:
            keys = array(random_values(rng, n, "f4", distinct=900))
            queue.push(keys, array(rng.integers(0, 99, (n, 3)), "i2"), mask=array(rng.random(n) < 0.9))
            queue.peek(5)
            queue.pop(n // 2, limit=1.0)
        queue.pop(50_000)
    for queue in ks.PriorityQueue(600_000, key_shape=(2,)), ks.PriorityQueue(5000, grow=False, key_shape=(2,)):
        for n in 150_000, 60_000, 100:
            queue.push(array(rng.integers(0, 99, (n, 2)), "i2"), array(rng.integers(0, 99, (n, 3)), "i2"))
        queue.pop(600_000, limit=90)


def packing(array, rng):
    tree = array(rng.integers(0, 99, (3000, 3)), "u1"), array(rng.random(3000)), array(rng.random((3000, 2)), "f2")
    ks.unpack(ks.pack(tree), tuple(leaf[0] for leaf in tree))


def selection(array, rng):
    lengths = rng.permutation([0, 1, 40, 700, 5000, 90_000, *rng.poisson(12, 300)])
    row_ptr = np.append(0, lengths.cumsum())
    scores = array(random_values(rng, row_ptr[-1], "f4", distinct=5000))
    for pointers in map(array, (row_ptr, rng.integers(-1000, 2 * row_ptr[-1], 12))):
        for k in 4, 6000:
            ks.segment_topk(pointers if k == 4 else pointers[:12], scores, k, check=False)
        ks.segment_topk(pointers[:9], scores[:3000], 4, check=False)
        ks.segment_topk_mask(pointers, scores, 4, check=False)
        wanted = array(rng.integers(-3, len(pointers) + 3, 40))
        ks.segment_topk(pointers, scores, 4, rows=wanted, sorted=False, check=False)
        for k, weights, replace in (4, None, False), (70, None, False), (4, scores, False), (4, scores, True):
            ks.segment_sample(pointers, k, rows=wanted, weights=weights, replace=replace, seed=1, check=False)
    ks.segment_topk(array(np.arange(1500) * 60 + 1), scores, 4)
    ks.segment_topk_mask(array(np.arange(1500) * 60 + 1), scores, 4)
    for k in 300, 20_000:
        ks.topk(array(random_values(rng, (3, 20_001), "f2")), k, lengths=array([-5, 9000, 2**40]))
    ks.segment_topk(array([0, row_ptr[-1]]), scores, 6000)
    ks.topk(array(random_values(rng, (2, 170_001), "f2")), 3000, lengths=array([160_000, 7]))
    ks.topk(array(random_values(rng, (5, 1301), "f8")), 1)
    for pointers in [0, 70_000, row_ptr[-1]], [-9, 2**40, 5]:
        ks.segment_sample(array(pointers), 300, weights=scores, replace=True, seed=1, check=False)
    ks.group_topk(array(rng.integers(-5, 400, 9000)), scores[:9000], 4, 300, check=False)


def sampling(array, rng):
    for rows, vocab in (1, 50_001), (9, 5001):
        logits = rng.normal(size=(rows, vocab)) * 3
        for values in logits, logits.round(), random_values(rng, (rows, vocab), "f4"):
            values = array(values, "f4")
            top_k = array(rng.choice([-1, 1, 50, 4000, 2**40], rows))
            top_p = array(rng.choice([np.nan, 0, 0.9, 0.999, 1], rows), "f4")
            ks.sample(values, top_k, top_p, seed=1)
            ks.sample_logits(values, top_k, top_p, seed=1, logprobs="filtered")
            ks.sample_logits(values, None, top_p, seed=1)
            ks.sample_logits(values, temperature=top_p, seed=1)
            ks.filter_logits(values, 50, 0.95)
            ks.filter_logits(values, temperature=top_p)

    for vocab in 5, 30, 300, 20_001:
        probs = array(rng.random((40, vocab)) ** 9, "f4")
        ks.sample(probs, seed=1)
        ks.sample(probs, top_p=0.5, seed=1)
        ks.filter_probs(probs)
    ks.filter_probs(array(rng.random((1, 131_075)), "f4"))
    with mock.patch("keysift.sampling.tuning.SHORT_THREADS_PER_MULTIPROCESSOR", 0):
        ks.sample_logits(array(rng.random((41, 43)), "f2"), seed=1)

    def untrusted(limit, *shape):
        wild = rng.choice([-1, -(2**63), 2**63 - 1, 2**32, limit], shape)
        return array(np.where(rng.random(shape) < 0.8, rng.integers(0, limit, shape), wild))

    for requests, vocab in (3, 5001), (400, 13):
        rows, words = 3 * requests, (vocab + 31) // 32
        logits = array(rng.normal(size=(rows, vocab)), "f4")
        stage = {
            "allowed": array(random_values(rng, (5, words), "i4")),
            "allowed_rows": untrusted(5, rows),
            "bias": ks.Bias(untrusted(vocab, 4, 300), array(rng.normal(size=(4, 300)), "f4"), untrusted(300, 4)),
            "penalties": ks.Penalties(array(rng.integers(-1, 2, (4, vocab)), "i4"), array(np.ones((4, 1)), "i4"), 1.2),
        }
        ks.sample_logits(logits, 0, 0.9, seed=1, slots=untrusted(4, rows), top_logprobs=20, **stage)
        for row_ptr in array(3 * np.arange(requests + 1)), untrusted(rows, requests + 1):
            ks.verify_drafts(
                logits, untrusted(vocab, requests, 2), 0, 0.9, row_ptr=row_ptr, check=False, seed=1, **stage,
                draft_logits=array(random_values(rng, (requests, 2, vocab), "f4")), slots=untrusted(4, requests),
            )  # fmt: skip


def distributed(array, rng):
    keys = array(rng.integers(0, 15, (5000, 3)), "i2")
    for mask in None, array(rng.random(5000) < 0.9):
        backends.backend_of(keys, "keys").run(PARTITION, (keys, mask), 300, [1])


def batches(array, rng):
    row_ptr, scores = array([0, 7, 90, 301]), array(random_values(rng, (5, 301), "f2"))
    options = BatchOptions(ROW_TOPK.name, Options(3, True, INT32), 5, (False, True, False, False))
    backends.backend_of(scores, "scores").run(batched(ROW_TOPK), (row_ptr, scores, None, None), options)


FAMILIES = {
    family.__name__: family
    for family in (hashing, merging, packing, queueing, selection, sampling, distributed, batches)
}
SHARED_KERNELS = {"queueing": {"grid_sort"}, "batches": {"for_each_element", "strided_copy"}}
SHARED_KERNELS["selection"] = kernels_in("cuda").difference(*SHARED_KERNELS.values())


def visit(families, backend, gpu, patch=setattr):
    """Runs some families' tours, and fails if one of their kernels is never launched."""
    names, launched, load, launch = {}, set(), gpu.load, Plan.launch

    def noting_load(path, *kernels):
        loaded = load(path, *kernels)
        names.update((kernel, name.split("<")[0]) for kernel, name in zip(loaded, kernels, strict=True))
        return loaded

    def noting_launch(plan, *arguments, **keywords):
        launch(plan, *arguments, **keywords)
        launched.update(names.get(step.kernel) for step in plan.steps if isinstance(step, Launch))

    patch(gpu, "load", noting_load)
    patch(Plan, "launch", noting_launch)
    for family in families:
        FAMILIES[family](backend.array, np.random.default_rng(0))
        missed = (kernels_in(family) | SHARED_KERNELS.get(family, set())) - launched
        assert not missed, f"the tour of {family} never launches {sorted(missed)}"


def main():
    from keysift.cuda.driver import get_gpu

    backend, gpu = TorchBackend("cuda"), get_gpu(0)
    # On a small GPU, planners take their paths for large inputs on ones that a sanitizer can afford.
    gpu.multiprocessors, gpu.l2_bytes = 2, 1 << 20
    for family in sys.argv[1:] or FAMILIES:
        visit([family], backend, gpu)
        backend.torch.cuda.synchronize()
        print(f"visited {family}", flush=True)


if __name__ == "__main__":
    main()
