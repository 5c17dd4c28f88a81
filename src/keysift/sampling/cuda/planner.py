"""Plans the sampling kernel: how many blocks share a row, and how many chunk maxima each keeps."""

from __future__ import annotations

import math

from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Gpu, Kernel
from keysift.cuda.plan import DeviceArray, Plan, Scalar
from keysift.sampling import tuning
from keysift.sampling.cuda.arguments import SHARED_STORAGE_BYTES, Parameter, SampleArguments
from keysift.sampling.ops import Options

_VECTORS_PER_BATCH = tuning.CHUNKS_PER_BATCH * tuning.THREADS
_BATCH_BYTES = 16 * tuning.THREADS
_CANDIDATE_BYTES = 8 * tuning.MAX_CANDIDATES
_MAX_GRID = 1 << 30


def plan_sample(
    plan: Plan, options: Options, values: DeviceArray, top_ks: DeviceArray | None, top_ps: DeviceArray | None,
    temperatures: DeviceArray | None, min_ps: DeviceArray | None, seeds: DeviceArray | None,
    offsets: DeviceArray | None, tokens: DeviceArray | None, floats: DeviceArray | None, stride: Scalar, top_k: Scalar,
    top_p: Scalar, temperature: Scalar, min_p: Scalar, seed: Scalar, offset: Scalar, default: Scalar,
) -> None:  # fmt: skip
    scale = "LogitScale" if options.name == "logits" else "ProbabilityScale"
    (kernel,) = plan.gpu.load("sampling/cuda/kernels.cuh", f"sample_rows<{values.dtype.cuda}, {scale}, {options.job}>")
    rows, vocab = math.prod(values.shape[:-1]), values.shape[-1]
    vectors = max(1, vocab * values.dtype.size // 16)
    cluster = _cluster_size(plan.gpu, kernel, rows, vectors)
    batches, shared = _shared_memory(plan.gpu, cluster, vectors)
    given = {
        Parameter.TOP_K: (top_ks, top_k),
        Parameter.TOP_P: (top_ps, top_p.as_float()),
        Parameter.TEMPERATURE: (temperatures, temperature.as_float()),
        Parameter.MIN_P: (min_ps, min_p.as_float()),
        Parameter.SEED: (seeds, seed),
        Parameter.OFFSET: (offsets, offset),
    }
    arrays, scalars = zip(*[given[parameter] for parameter in Parameter], strict=True)
    arguments = SampleArguments(
        values=values, arrays=arrays, tokens=tokens, floats=floats, stride=stride, scalars=scalars,
        is_wide=sum(1 << i for i, array in enumerate(arrays) if array is None or array.dtype.size == 8),
        is_unsigned=sum(1 << i for i, array in enumerate(arrays) if array and array.dtype.kind == "u"),
        is_per_row=sum(1 << i for i, array in enumerate(arrays) if array and array.shape),
        default_token=default, rows=rows, vocab=vocab, batches=batches, token_bytes=options.index_dtype.size,
    )  # fmt: skip
    grid = min(rows * cluster, _MAX_GRID), ceil_div(rows, _MAX_GRID)
    plan.launch(kernel, arguments, grid, tuning.THREADS, shared=shared, cluster=cluster, pdl=True)


def _cluster_size(gpu: Gpu, kernel: Kernel, rows: int, vectors: int) -> int:
    """Gives a row as many blocks as have work to do and get a multiprocessor to themselves."""
    cluster = tuning.MAX_CLUSTER if gpu.arch >= 90 else 1
    while cluster > 1 and (
        vectors < cluster * _VECTORS_PER_BATCH // 4
        or tuning.BLOCKS_PER_MULTIPROCESSOR * rows * cluster
        > kernel.resident_blocks(tuning.THREADS, _shared_memory(gpu, cluster, vectors)[1], cluster)
    ):
        cluster //= 2
    return cluster


def _shared_memory(gpu: Gpu, cluster: int, vectors: int) -> tuple[int, int]:
    """Returns a block's batches of chunk maxima, and its bytes. Sorting the candidates reuses the maxima's memory."""
    room = max(gpu.max_shared // tuning.BLOCKS_PER_MULTIPROCESSOR - SHARED_STORAGE_BYTES, _CANDIDATE_BYTES)
    batches = min(ceil_div(vectors, cluster * _VECTORS_PER_BATCH), tuning.MAX_BATCHES, room // _BATCH_BYTES)
    return batches, SHARED_STORAGE_BYTES + max(batches * _BATCH_BYTES, _CANDIDATE_BYTES)
