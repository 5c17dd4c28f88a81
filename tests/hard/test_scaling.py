"""Ten times a benchmark's usual size takes about ten times its time and memory. Give these the GPU to themselves."""

import pytest

import keysift as ks

pytestmark = pytest.mark.hard


def hashing(torch, scale):
    keys = torch.randint(2**62, (scale * 10**7,))
    return lambda: ks.Indexer().insert(keys)


def merging(torch, scale):
    a, b = (torch.randint(3, (scale * 2**24,), dtype=torch.int32).cumsum(0, dtype=torch.int32) for _ in range(2))
    return lambda: ks.merge(a, b)


def queueing(torch, scale):
    keys = torch.rand(scale * 10**7)

    def run():
        queue = ks.PriorityQueue()
        queue.push(keys, keys)
        queue.pop(len(keys) // 10)

    return run


def selection(torch, scale):
    row_ptr = torch.poisson(torch.full((scale * 4_000_000 + 1,), 12.0)).long().cumsum(0)
    scores = torch.rand(int(row_ptr[-1]))
    return lambda: ks.segment_topk(row_ptr, scores, 4)


def sampling(torch, scale):
    logits = 3 * torch.randn(scale * 256, 128_256)
    return lambda: ks.sample_logits(logits, 0, 0.95, seed=0)


def unique(torch, scale):
    keys = torch.randint(scale * 10**7, (scale * 10**7,))
    return lambda: ks.unique(keys, return_inverse=True, return_counts=True)


def eviction(torch, scale):
    cache, keys = ks.Indexer(scale * 2**22, evict="lru", device="cuda"), torch.arange(scale * 2**20)
    for _ in range(5):
        cache.insert(keys.add_(len(keys)))
    return lambda: cache.insert(keys.add_(len(keys)))


def attention(torch, scale):
    scores = torch.randn(scale * 4096, 65_536, dtype=torch.bfloat16)
    return lambda: ks.topk(scores, 2048, sorted=False, index_dtype="int32")


def neighbours(torch, scale):
    row_ptr, weights = 20 * torch.arange(scale * 10**6 + 1), torch.rand(scale * 20 * 10**6)
    return lambda: [ks.segment_sample(row_ptr, 15, weights=given, seed=0) for given in (None, weights)]


def serving(torch, scale):
    logits = 3 * torch.randn(scale * 256, 128_256, dtype=torch.bfloat16)
    penalties = ks.Penalties((torch.rand(logits.shape) < 0.005).int(), None, 1.2)
    return lambda: ks.sample_logits(logits, 50, 0.95, seed=0, penalties=penalties, top_logprobs=20)


def records(torch, scale):
    leaves = torch.rand(scale * 10**7), torch.randint(99, (scale * 10**7, 3), dtype=torch.uint8)
    return lambda: ks.pack(leaves)


def cost(torch, call):
    """The best of five times, and the most memory that a call added."""
    times, held = [], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times), torch.cuda.max_memory_allocated() - held


@pytest.mark.parametrize(
    "job", [hashing, merging, queueing, selection, sampling, unique, eviction, attention, neighbours, serving, records]
)
def test_ten_times_the_size(torch, job):
    (time, memory), (large_time, large_memory) = (cost(torch, job(torch, scale)) for scale in (1, 10))
    print(f"{job.__name__}: {large_time / time:.1f}× the time, {large_memory / memory:.1f}× the memory")
    # The smaller job gets more from the cache, and a queue adds a logarithm.
    assert large_time <= 20 * time and large_memory <= 12 * memory
