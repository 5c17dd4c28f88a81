"""The shared device code and every kind of launch, against NumPy and the CPU twins."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from keysift import backends
from keysift.core import dtypes
from keysift.core.operation import Operation, Spec, ceil_div
from keysift.cpu import jit, pool
from keysift.cpu.order import order_of, ordered
from tests.backends import NUMBERS, assert_same_bits, bfloat16, random_values, ranks

PROBES = str(Path(__file__).with_name("probes.cuh"))
BLOCKS, THREADS = 4, 96


@jit.parallel
def rank_kernel(part, parts, values, order, out):
    for i in range(len(values) * part // parts, len(values) * (part + 1) // parts):
        out[i] = ordered(values[i], order)


def rank_cpu(options, values, out, back):
    pool.run(rank_kernel, 3, values.bits, order_of(values.dtype), out.bits)


def plan_round_trip(plan, kernel, values, *outputs):
    plan.launch(*plan.gpu.load(PROBES, kernel), (values, *outputs, values.size), ceil_div(values.size, 128), 128)


def plan_rank(plan, options, values, *outputs):
    plan_round_trip(plan, f"rank_values<{values.dtype.cuda}>", values, *outputs)


def plan_narrow(plan, dtype, *arrays):
    plan_round_trip(plan, f"narrow<{dtype.cuda}>", *arrays)


def plan_sums(plan, cluster, values, before, totals):
    cluster = cluster and plan.gpu.arch >= 90
    (kernel,) = plan.gpu.load(PROBES, f"sum_blocks<{int(cluster)}>")
    shape = {"cluster": BLOCKS, "pdl": True} if cluster else {"cooperative": True}
    assert kernel.resident_blocks(THREADS, 60_000, shape.get("cluster", 1)) >= BLOCKS
    barrier, sums = plan.scratch(4), plan.scratch(8 * BLOCKS)
    plan.fill(barrier, 0, 4)
    plan.launch(kernel, (values, before, sums, barrier), BLOCKS, THREADS, shared=60_000, **shape)
    plan.copy(totals, sums, 8 * BLOCKS)


def operation(name, results):
    return Operation(name, results, cpu=f"{__name__}:{name}_cpu", cuda=f"{__name__}:plan_{name}")


RANK = operation("rank", lambda _, values: [Spec(values.shape, dtypes.UNSIGNED[values.dtype.size]), values])
NARROW = operation("narrow", lambda dtype, values: [Spec(values.shape, dtype), values])
SUMS = operation("sums", lambda _, values: [values, Spec((BLOCKS,), values.dtype)])


def run(backend, operation, values, options=()):
    values = backend.array(values)
    return [backend.numpy(output) for output in backends.backend_of(values, "values").run(operation, [values], options)]


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_one_order(backend, rng, dtype):
    values = random_values(rng, 1000, dtype)
    out, back = run(backend, RANK, values)
    assert_same_bits(ranks(out), ranks(values))
    if backend.on_gpu:
        assert_same_bits(*ranks(np.stack([back, values])))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), bfloat16], ids=str)
def test_half_precision_rounds_to_even(gpu_backend, rng, dtype):
    values = np.append(rng.normal(size=500) * 1e3, [1e9, -np.inf, np.nan, 1e-7, 257, 2049]).astype(np.float32)
    narrowed, widened = run(gpu_backend, NARROW, values, dtypes.named(dtype.name))
    with np.errstate(over="ignore"):
        assert_same_bits(narrowed, values.astype(dtype))
    np.testing.assert_array_equal(widened, narrowed.astype(np.float32))


@pytest.mark.parametrize("cluster", [True, False])
def test_blocks_cooperate(gpu_backend, rng, cluster):
    values = rng.integers(-(2**40), 2**40, BLOCKS * THREADS)
    before, totals = run(gpu_backend, SUMS, values, cluster)
    assert_same_bits(before, np.cumsum(values) - values)
    assert_same_bits(totals, values.reshape(BLOCKS, -1).sum(1))


@pytest.mark.parametrize("cluster", [True, False])
def test_launches_replay_in_a_graph_and_run_on_new_threads(torch_backend, rng, cluster):
    if not torch_backend.on_gpu:
        pytest.skip("needs a GPU")
    torch, values = torch_backend.torch, torch_backend.array(rng.integers(0, 99, BLOCKS * THREADS))
    place, graph = backends.backend_of(values, "values"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before, _ = place.run(SUMS, [values], cluster)
    values += 1
    graph.replay()
    assert torch.equal(before, values.cumsum(0) - values)
    assert torch.equal(ThreadPoolExecutor(1).submit(place.run, SUMS, [values], cluster).result()[0], before)


def test_probes_compile(offline_gpu):
    offline_gpu.load(PROBES, "rank_values<bf16>", "narrow<f16>", "sum_blocks<true>", "sum_blocks<false>")
    assert offline_gpu.compiled == {"rank_values", "narrow", "sum_blocks"}
