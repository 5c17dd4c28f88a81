"""Plans the sampling kernel: how many blocks share a row, and how much of a summary each keeps."""

from __future__ import annotations

import math
import struct

from keysift.core.operation import Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu, Kernel
from keysift.sampling.operation import Options

# These mirror team.cuh, row.cuh, shortlist.cuh and kernels.cuh.
_THREADS = 512
_LARGEST_TEAM = 8
_VECTORS_PER_BATCH = 8 * _THREADS
_BATCH_BYTES = 16 * _THREADS
_MAX_BATCHES = 8
_CANDIDATE_BYTES = 3072 * 8
_FIXED_BYTES = 33152
_JOBS = ("TOKENS", "RAW_LOGPROBS", "FILTERED_LOGPROBS", "FILTER")

_MAX_GRID = 1 << 30
_pack_floats = struct.Struct("3d").pack
_unpack_bits = struct.Struct("3q").unpack


def plan_sample(gpu: Gpu, options: Options, values: Spec, *parameters: Spec | None) -> Plan:
    name, job, index_dtype = options
    scale = "LogitScale" if name == "logits" else "ProbabilityScale"
    (kernel,) = gpu.load("sampling/kernels.cuh", f"sample_rows<{values.dtype.cuda}, {scale}, {_JOBS[job]}>")
    rows, vocab = math.prod(values.shape[:-1]), values.shape[-1]
    vectors = max(1, vocab * values.dtype.size // 16)
    team = _team_size(gpu, kernel, rows, vectors)
    batches, shared = _summary_size(gpu, team, vectors)
    grid = min(rows * team, _MAX_GRID), ceil_div(rows, _MAX_GRID)
    run = kernel.configure(grid, _THREADS, shared=shared, cluster=team, overlap=True)
    wide = sum(1 << i for i, spec in enumerate(parameters) if spec is None or spec.dtype.size == 8)
    per_row = sum(1 << i for i, spec in enumerate(parameters) if spec and spec.shape)
    unsigned = sum(1 << i for i, spec in enumerate(parameters) if spec and spec.dtype.kind == "u")
    constants = wide, unsigned, per_row, rows, vocab, batches, index_dtype.size

    def launch(stream: int, workspace: int, *arguments: int) -> None:
        floats = _unpack_bits(_pack_floats(*arguments[11:14]))  # top_p, temperature and min_p.
        run(stream, *arguments[:11], *floats, *arguments[14:], *constants)

    return Plan(launch)


def _team_size(gpu: Gpu, kernel: Kernel, rows: int, vectors: int) -> int:
    """As many blocks to a row as have work to do and get a multiprocessor each; two would fit in one."""
    team = _LARGEST_TEAM if gpu.arch >= 90 else 1
    while team > 1 and (
        vectors < team * _VECTORS_PER_BATCH // 4
        or 2 * rows * team > kernel.resident_blocks(_THREADS, _summary_size(gpu, team, vectors)[1], team)
    ):
        team //= 2
    return team


def _summary_size(gpu: Gpu, team: int, vectors: int) -> tuple[int, int]:
    """A summary's batches, and a block's bytes of shared memory. The shortlist is sorted where the summary was."""
    room = max(gpu.max_shared // 2 - _FIXED_BYTES, _CANDIDATE_BYTES)  # For two blocks to a multiprocessor.
    batches = min(ceil_div(vectors, team * _VECTORS_PER_BATCH), _MAX_BATCHES, room // _BATCH_BYTES)
    return batches, _FIXED_BYTES + max(batches * _BATCH_BYTES, _CANDIDATE_BYTES)
