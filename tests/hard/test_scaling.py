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


@pytest.mark.parametrize("job", [hashing, merging, queueing, selection, sampling])
def test_ten_times_the_size(torch, job):
    (time, memory), (large_time, large_memory) = (cost(torch, job(torch, scale)) for scale in (1, 10))
    print(f"{job.__name__}: {large_time / time:.1f}× the time, {large_memory / memory:.1f}× the memory")
    # The smaller job gets more from the cache, and a queue adds a logarithm.
    assert large_time <= 20 * time and large_memory <= 12 * memory
