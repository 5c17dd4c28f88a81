"""Top-k against a stable sort, on both sides of each length and k at which a device changes its method."""

import numpy as np
import pytest

import keysift as ks
from keysift.core import dtypes
from keysift.core.operation import Spec
from keysift.cuda.plan import Plan
from keysift.selection import tuning
from keysift.selection.cuda import problem
from keysift.selection.ops import DENSE_TOPK, GROUP_TOPK, ROW_SAMPLE, Options, SampleOptions
from tests.backends import NUMBERS, random_values
from tests.selection import oracle

LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 300]
LENGTHS += [511, 512, 513, 1023, 1024, 2047, 2048, 4088, 4096, 4097, 8190, 9001]
KS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 640, 641, 1280, 1281, 5120, 5121]


def one_bucket(rng, size):
    """Nearly all scores differ in their last bits alone, and a few stretch the range."""
    scores = (rng.integers(0, 500, size, dtype=np.uint32) + np.float32(1).view(np.uint32)).view(np.float32)
    scores[rng.integers(size, size=3)] = [1e30, -1e30, 0]
    return scores


PATTERNS = {
    "normal": lambda rng, size: rng.standard_normal(size, np.float32),
    "ties": lambda rng, size: random_values(rng, size, np.float32, distinct=40),
    "equal": lambda rng, size: np.full(size, -np.inf, np.float32),
    "ascending": lambda rng, size: np.arange(size, dtype=np.float32),
    "descending": lambda rng, size: -np.arange(size, dtype=np.float32),
    "one bucket": one_bucket,
}


def graph(rng, few, lengths=LENGTHS):
    """A `row_ptr` and a number of scores: few enough for a GPU's single launch, or too many."""
    row_ptr = oracle.row_ptr_of(rng.permutation([*lengths, *rng.integers(0, 33, 100)]), start=3)
    assert row_ptr[-1] <= tuning.FEW_EDGES
    return row_ptr, row_ptr[-1] if few else tuning.FEW_EDGES + 1


both_sizes = pytest.mark.parametrize("few", [True, False], ids=["few", "many"])


@both_sizes
@pytest.mark.parametrize("k", KS)
def test_every_k(backend, rng, few, k):
    row_ptr, edges = graph(rng, few)
    oracle.check_segments(backend, row_ptr, PATTERNS["normal" if k % 2 else "ties"](rng, edges), k, largest=k % 3 > 0)


@both_sizes
@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_pattern(backend, rng, few, pattern):
    row_ptr, edges = graph(rng, few)
    for k in (4, 50):
        oracle.check_segments(backend, row_ptr, PATTERNS[pattern](rng, edges), k)


@both_sizes
@pytest.mark.parametrize("k", [0, 4, 40, 300, 10**30, "own", "ratio"])
def test_masks(backend, rng, few, k):
    row_ptr, edges = graph(rng, few)
    scores = PATTERNS["normal" if k in (4, 300) else "ties"](rng, edges)
    if k == "own":
        k = rng.choice([-5, 0, 1, 3, 8, 9, 33, 131, 10**6], row_ptr.size - 1)
    elif k == "ratio":
        k = (np.diff(row_ptr) + 1) // 2
    oracle.check_segment_mask(backend, row_ptr, scores, k)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_dtype(backend, rng, dtype):
    row_ptr, edges = graph(rng, few=True, lengths=[0, 33, 300, 1000, 4500])
    oracle.check_segments(backend, row_ptr, random_values(rng, edges, dtype), 4)
    oracle.check_segments(backend, row_ptr, random_values(rng, edges, dtype, distinct=50), 40, largest=False)


@pytest.mark.parametrize(("dtype", "k"), [("i1", 4), ("f2", 4), ("f8", 4), ("f8", 512), ("f8", 513), ("f8", 2049)])
def test_every_width_in_a_large_job(backend, rng, dtype, k):
    row_ptr, edges = graph(rng, few=False)
    oracle.check_segments(backend, row_ptr, random_values(rng, edges, dtype), k, largest=False)


@both_sizes
def test_heads(backend, rng, few):
    row_ptr, edges = graph(rng, few, lengths=[0, 33, 300, 1000, 4500])
    scores = random_values(rng, (edges, 3), np.float32, distinct=3000)
    oracle.check_segments(backend, row_ptr, scores, 3)
    oracle.check_segment_mask(backend, row_ptr, scores, rng.integers(0, 12, row_ptr.size - 1))


@pytest.mark.parametrize("pattern", ["normal", "ties", "equal"])
def test_rows_for_the_whole_gpu(backend, rng, pattern):
    row_ptr = oracle.row_ptr_of([5, 100_000, 700, 90_001])
    scores = PATTERNS[pattern](rng, row_ptr[-1])
    oracle.check_segments(backend, row_ptr, scores, 7000)
    oracle.check_segment_mask(backend, row_ptr, scores, np.array([2, 5500, 0, 45_000]))
    oracle.check_dense(backend, scores, 3000)


@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((tuning.FEW_TASKS + 1, 3), 2),
        ((7,), 9),
        ((2, 3, 40), 5),
        ((5, 4096), 128),
        ((5, 4096), 129),
        pytest.param((5, 513), 8, marks=pytest.mark.smoke),
        ((5, 4096), 4),
        ((5, 4097), 4),
        ((3, 8192), 64),
        ((3, 8191), 512),
        ((3, 20_000), 1000),
        ((2, 6000), 6000),
        ((2, 170_001), 3000),
        ((3, 70_001), 6000),
        ((5, 4096), 1),
        ((5, 1301), 1),
        ((2 * tuning.FEW_TASKS_PER_WINNER + 1, 23), 2),
    ],
    ids=str,
)
def test_equal_rows(backend, rng, shape, k):
    oracle.check_dense(backend, random_values(rng, shape, np.float32, distinct=5000), k)


def test_many_long_equal_rows(gpu_backend, rng):
    rows = 64 if gpu_backend.emulated else 2500
    oracle.check_dense(gpu_backend, rng.integers(-9999, 9999, (rows, 4200)).astype(np.float32), 4)


@pytest.mark.parametrize("k", [4, 31, 32])
def test_long_rows_by_single_warps(gpu_backend, rng, monkeypatch, k):
    """As in a far larger job. Plans are cached, so no other test may use these shapes."""
    monkeypatch.setattr(tuning, "SHARES_PER_MULTIPROCESSOR", 1)
    row_ptr = oracle.row_ptr_of([4097, 8190, 16_384, 16_385, 9000], start=1)
    scores = PATTERNS["normal"](rng, row_ptr[-1])
    padded = np.pad(scores, (0, 20_000 if gpu_backend.emulated else 4_000_000))
    result = ks.segment_topk(gpu_backend.array(row_ptr), gpu_backend.array(padded), k)
    oracle.assert_topk(gpu_backend, result, oracle.expected_topk(oracle.segments(row_ptr), scores, k))


def test_long_chunks(backend, rng):
    scores = rng.standard_normal(70_000 if backend.emulated else 2_200_000, np.float32)
    for size in (scores.size, scores.size // 4):
        oracle.check_dense(backend, scores[:size], 1)


@pytest.mark.parametrize("num_groups", [1, 255, 256, 3000, 65_536])
def test_groups(backend, rng, num_groups):
    edges = 2 * 16_384 + 77
    groups = np.where(rng.random(edges) < 0.3, num_groups // 2, rng.integers(-1, num_groups, edges))
    scores, members = PATTERNS["ties"](rng, edges), oracle.members_of(groups, num_groups)
    result = ks.group_topk(backend.array(groups), backend.array(scores), 3, num_groups)
    oracle.assert_topk(backend, result, oracle.expected_topk(members, scores, 3))


@pytest.mark.parametrize(("shape", "dtype", "id_dtype"), [((4096,), "f8", "i2"), ((3000, 3), "f4", "u1")], ids=str)
def test_group_masks_and_heads(backend, rng, shape, dtype, id_dtype):
    groups = np.minimum(rng.geometric(0.1, shape[0]), 49).astype(id_dtype)
    scores, members = random_values(rng, shape, dtype, distinct=200), oracle.members_of(groups, 50)
    arguments, k = (backend.array(groups), backend.array(scores)), rng.integers(-1, 60, 50)
    result = ks.group_topk(*arguments, 40, 50, largest=False)
    oracle.assert_topk(backend, result, oracle.expected_topk(members, scores, 40, largest=False))
    backend.assert_same(ks.group_topk_mask(*arguments, backend.array(k), 50), oracle.expected_mask(members, scores, k))


@pytest.mark.smoke
def test_wide_positions(gpu_backend, rng, monkeypatch):
    """The kernels for 2^31 scores and more, on few. Plans are cached, so no other test may use these shapes."""
    monkeypatch.setattr(problem, "WIDE", 0)
    groups = rng.permutation(np.repeat(np.arange(301), [70_000, 5000, 900, *rng.integers(0, 40, 298)]))
    scores, members = PATTERNS["ties"](rng, groups.size), oracle.members_of(groups, 301)
    for k in (4, 4500):
        result = ks.group_topk(gpu_backend.array(groups), gpu_backend.array(scores), k, 301)
        oracle.assert_topk(gpu_backend, result, oracle.expected_topk(members, scores, k))


def test_power_law_graph(backend, rng, on_cpu):
    """Enough rows for every thread and every warp to take several, with the bits of the CPU's kernels."""
    rows = 1000 if backend.emulated else 100_000
    row_ptr = oracle.row_ptr_of(np.minimum(8 * (1 + rng.pareto(1.1, rows)), 10 * rows).astype(int))
    scores = rng.standard_normal(row_ptr[-1], np.float32).round(2)
    rows_of_edges = np.repeat(np.arange(rows), np.diff(row_ptr))
    for k in (4, 32):
        result = ks.segment_topk(backend.array(row_ptr), backend.array(scores), k)
        oracle.assert_topk(backend, result, on_cpu(ks.segment_topk, row_ptr, scores, k))
    oracle.assert_topk(
        backend,
        ks.group_topk(backend.array(rows_of_edges), backend.array(scores), k, rows),
        on_cpu(ks.segment_topk, row_ptr, scores, k),
    )
    some = oracle.expected_topk([np.arange(*row_ptr[r : r + 2]) for r in range(0, rows, 97)], scores, k)
    np.testing.assert_array_equal(backend.numpy(result.indices)[::97], some[1])


def test_kernels_compile(offline_gpu):
    index, scores = dtypes.INT64, Spec((10**6,), dtypes.FLOAT32)
    for shape, k in ((10, 100), 4), ((10, 30_000), 500), ((1, 30_000), 40_000):
        Plan(offline_gpu, DENSE_TOPK, Options(k, True, index), Spec(shape, dtypes.BFLOAT16), None)
    for rows, k, weights in (9, 4, None), (9, 100, None), (9, 4, scores), (999, 4, scores):
        options = SampleOptions(k, bool(weights), index)
        Plan(offline_gpu, ROW_SAMPLE, options, Spec((rows,), index), None, weights, None, None)
    Plan(offline_gpu, GROUP_TOPK, Options(10**4, True, index, 200), Spec(scores.shape, index), scores, None)
    Plan(offline_gpu, DENSE_TOPK, Options(4, True, index), Spec((10**5, 64), dtypes.BFLOAT16), None)
    offline_gpu.assert_compiled_all("selection")
