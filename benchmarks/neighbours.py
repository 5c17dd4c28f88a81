"""`segment_sample` against a copy of its bytes, plain draws with replacement, and `segment_topk`."""

from functools import partial

import numpy as np
import torch

import keysift as ks
from benchmarks import harness
from benchmarks.harness import LIMIT, OURS, Case, Result

K = 15


def check(drawn, row_ptr):
    """Each row has its number of distinct positions, in order, and on average they lie in its middle."""
    lengths, valid = row_ptr.diff()[:, None], drawn >= 0
    assert torch.equal(valid, torch.arange(drawn.shape[1], device=drawn.device) < lengths)
    assert (drawn.diff() > 0)[valid[:, 1:]].all()
    shares = ((drawn - row_ptr[:-1, None] + 0.5) / lengths)[valid]
    assert 0 < shares.min() < shares.max() < 1
    assert abs(shares.mean() - 0.5) < 0.01


def uniform(rows, degree):
    row_ptr = torch.arange(rows + 1, device="cuda") * degree
    call = partial(ks.segment_sample, row_ptr, K, seed=1)
    check(drawn := call(), row_ptr)

    def in_torch():
        return row_ptr[:-1, None] + (torch.rand(rows, K, device="cuda") * row_ptr.diff()[:, None]).long()

    result = Result({OURS: harness.gpu_time(call)}).beside("PyTorch, with replacement", harness.event_time, in_torch)
    return result.beside(LIMIT, harness.copy_time, row_ptr.nbytes + drawn.nbytes)


def weighted(make_row_ptr, rows):
    row_ptr = make_row_ptr(rows)
    weights = torch.rand(int(row_ptr[-1]), device="cuda") + 0.01
    call = partial(ks.segment_sample, row_ptr, K, weights=weights, seed=1)
    check(call(), row_ptr)
    calls = {OURS: call, LIMIT: partial(ks.segment_topk, row_ptr, weights, K)}
    return Result({name: harness.gpu_time(timed) for name, timed in calls.items()}, notes={LIMIT: "segment_topk"})


def uniform_on_cpu(rows, degree):
    row_ptr, rng = np.arange(rows + 1) * degree, np.random.default_rng(0)
    call = partial(ks.segment_sample, row_ptr, K, seed=1)
    check(torch.from_numpy(call()), torch.from_numpy(row_ptr))

    def in_numpy():
        return row_ptr[:-1, None] + (rng.random((rows, K)) * np.diff(row_ptr)[:, None]).astype(np.int64)

    return Result({OURS: harness.wall_time(call)}, "wall").beside(
        "NumPy, with replacement", harness.wall_time, in_numpy
    )


def cases(pareto):
    for degree in 20, 5000:
        yield Case(f"segment_sample, {K} of each of 1M rows of {degree:,}", partial(uniform, 10**6, degree))
    yield Case(f"segment_sample, weighted, 2M Pareto(1.1) rows, k={K}", partial(weighted, pareto, 2_000_000))
    name = f"segment_sample, {K} of each of 100,000 rows of 5,000"
    yield from harness.cpu_cases(name, partial(uniform_on_cpu, 100_000, 5000))
