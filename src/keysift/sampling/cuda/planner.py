"""Plans the sampling kernels: which of them run, and how many threads or blocks share a row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from keysift.core.dtypes import BOOL
from keysift.core.operation import ceil_div
from keysift.cuda.gpu import Gpu, Kernel
from keysift.cuda.plan import DeviceArray, Plan, Scalar, Word
from keysift.sampling import tuning
from keysift.sampling.cuda.arguments import (
    BIAS_ENTRY_BYTES,
    EDIT_STORAGE_BYTES,
    ESTIMATE_STORAGE_BYTES,
    OUTCOME_BYTES,
    SHARED_STORAGE_BYTES,
    ChainArguments,
    Parameter,
    SampleArguments,
    ScoreArguments,
    StageArguments,
    Table,
)
from keysift.sampling.options import (
    ANY_FILTER,
    FILTER,
    FILTERED_LOGPROBS,
    MATRICES,
    NO_FILTER,
    ONLY_TOP_P,
    Call,
    Inputs,
    Options,
)

_VECTORS_PER_BATCH = tuning.CHUNKS_PER_BATCH * tuning.THREADS
_BATCH_BYTES = 16 * tuning.THREADS
_CANDIDATE_BYTES = 8 * tuning.MAX_CANDIDATES
_MAX_GRID = 1 << 30
_SCALES = {"logits": "LogitScale", "probs": "ProbabilityScale"}
_NO_EDITS = "Stage<Absent, Absent, Absent, false>"


def plan_sample(plan: Plan, options: Options, *arguments: Any) -> None:
    call = Call.of(options, *arguments)
    inputs, outputs = call.inputs, call.outputs
    values, whole = inputs.values.dtype.cuda, _sample_arguments(call)
    is_staged = call.is_scored or any(inputs[7:])
    stage = _stage_type(inputs) if is_staged else "NoStage"
    if is_staged:
        outcomes = plan.scratch(whole.rows * OUTCOME_BYTES) if call.is_scored or inputs.drafts else None
        whole = whole._replace(stage=_stage_arguments(call)._replace(outcomes=outcomes))
    draw = whole._replace(
        tokens=None if inputs.drafts else whole.tokens, floats=None if call.is_scored else whole.floats
    )

    _launch_draw(plan, call, stage, draw)

    if call.is_scored:
        is_filtered = options.job == FILTERED_LOGPROBS
        stage = stage if is_filtered else _stage_type(Inputs(inputs.values, allowed=inputs.allowed))
        score = ScoreArguments(whole, *outputs[2:5], top_count=options.top_count or 0, is_filtered=is_filtered)
        _launch_clusters(plan, "logprobs", f"score_rows<{values}, {stage}>", stage, inputs.values, score)
    if inputs.draft_values:
        name = f"judge_drafts<{values}, {stage}, {inputs.draft_values.dtype.cuda}, {_SCALES[options.draft_name]}>"
        _launch_clusters(plan, "drafts", name, stage, inputs.draft_values, whole)
    if inputs.drafts:
        (kernel,) = plan.gpu.load("sampling/cuda/chains.cuh", "follow_chains")
        chains = ChainArguments(whole.stage.drafts, outcomes, outputs.tokens, outputs.lengths, whole.token_bytes)
        plan.launch(kernel, chains, ceil_div(chains.drafts.rows, 128), 128, pdl=True)


def _launch_draw(plan: Plan, call: Call, stage: str, arguments: SampleArguments) -> None:
    options, values, vocab = call.options, call.inputs.values, arguments.vocab
    form = f"{values.dtype.cuda}, {_SCALES[options.name]}, {call.draw_job}"
    is_plain_draw = stage == "NoStage" and options.job != FILTER
    if is_plain_draw and options.filters == NO_FILTER and vocab <= tuning.TINY_VOCABS[-1]:
        size = min(size for size in tuning.TINY_VOCABS if size >= vocab)
        (kernel,) = plan.gpu.load("sampling/cuda/tiny_rows.cuh", f"sample_tiny_rows<{form}, {size}>")
        grid = _grid(ceil_div(arguments.rows, tuning.SHORT_THREADS))
        plan.launch(kernel, arguments, grid, tuning.SHORT_THREADS, pdl=True)
    elif _is_short(plan.gpu, call, arguments.rows):
        has_filters = options.filters != NO_FILTER
        name = f"sample_short_rows<{form}, {options.over}, {stage}, {str(has_filters).lower()}>"
        _launch_short(plan, name, tuning.FILTERED_SHORT_ITEMS if has_filters else tuning.SHORT_ITEMS, arguments)
    elif is_plain_draw and options.name == "probs" and options.filters != ANY_FILTER:
        name = f"sample_by_estimates<{values.dtype.cuda}, {str(options.filters == ONLY_TOP_P).lower()}>"
        (kernel,) = plan.gpu.load("sampling/cuda/estimates.cuh", name)
        shared = ESTIMATE_STORAGE_BYTES
        cluster = _cluster_size(plan.gpu, kernel, arguments.rows, vocab * values.dtype.size // 16, lambda _: shared)
        grid = _grid(arguments.rows * cluster)
        plan.launch(kernel, arguments, grid, tuning.THREADS, shared=shared, cluster=cluster, pdl=True)
    else:
        _launch_clusters(plan, "kernels", f"sample_rows<{form}, {options.over}, {stage}>", stage, values, arguments)


def _grid(blocks: int) -> tuple[int, int]:
    return min(blocks, _MAX_GRID), ceil_div(blocks, _MAX_GRID)


def _sample_arguments(call: Call) -> SampleArguments:
    inputs, scalars = call.inputs, call.scalars
    arrays = tuple(getattr(inputs, parameter.name.lower()) for parameter in Parameter)
    numbers = [getattr(scalars, parameter.name.lower()) for parameter in Parameter]
    return SampleArguments(
        values=inputs.values, arrays=arrays, tokens=call.outputs.tokens, floats=call.outputs.floats,
        stride=scalars.stride, inner=scalars.inner, outer_stride=scalars.outer_stride,
        scalars=tuple(
            number.as_float() if which >= Parameter.TOP_P and isinstance(number, Scalar) else number
            for which, number in enumerate(numbers)
        ),
        is_wide=sum(1 << i for i, array in enumerate(arrays) if array is None or array.dtype.size == 8),
        is_unsigned=sum(1 << i for i, array in enumerate(arrays) if array and array.dtype.kind == "u"),
        is_per_row=sum(1 << i for i, array in enumerate(arrays) if array and array.size > 1),
        default_token=scalars.default, period=call.period, vocab=inputs.values.shape[-1],
        rows=inputs.drafts.shape[0] * call.positions if inputs.drafts else math.prod(inputs.values.shape[:-1]),
        token_bytes=call.options.index_dtype.size,
    )  # fmt: skip


def _stage_arguments(call: Call) -> StageArguments:
    def table(name: str) -> Table:
        if (array := getattr(call.inputs, name)) is None:
            return Table()
        has_rows = name in MATRICES or name == "drafts"
        rows, width = (math.prod(array.shape[:-1]), array.shape[-1]) if has_rows else (array.size, 1)
        stride: Word = getattr(call.scalars, f"{name}_stride", width) if rows > 1 else 0
        return Table(array, stride, rows, width, is_wide=array.dtype.size == 8, is_unsigned=array.dtype.kind == "u")

    tables: dict[str, Any] = {name: table(name) for name in StageArguments._fields if name in Inputs._fields}
    logit_rows = math.prod(call.inputs.values.shape[:-1])
    return StageArguments(**tables, slot_count=call.slot_count, logit_rows=logit_rows, positions=call.positions)


def _stage_type(inputs: Inputs) -> str:
    allowed, prompt = (
        "Absent" if array is None else "u8" if array.dtype is BOOL else "u32"
        for array in (inputs.allowed, inputs.prompt)
    )
    counts = inputs.counts.dtype.cuda if inputs.counts else "Absent"
    has_lists = bool(inputs.bias_ids or (inputs.counts and inputs.drafts))
    return f"Stage<{allowed}, {counts}, {prompt}, {str(has_lists).lower()}>"


def _is_short(gpu: Gpu, call: Call, rows: int) -> bool:
    """Short rows compare each token with every bias, and their quickselect pays only if there are many of them."""
    vocab, biases = call.inputs.values.shape[-1], call.inputs.bias_ids.shape[-1] if call.inputs.bias_ids else 0
    if biases * vocab > tuning.MAX_SHORT_BIAS_PAIRS:
        return False
    if call.options.filters == NO_FILTER:
        return bool(vocab <= tuning.MAX_SHORT_VOCAB)
    return bool(
        vocab <= tuning.MAX_FILTERED_SHORT_VOCAB and rows > tuning.FEW_ROWS_PER_MULTIPROCESSOR * gpu.multiprocessors
    )


def _launch_short(plan: Plan, name: str, most_items: int, arguments: SampleArguments) -> None:
    (kernel,) = plan.gpu.load("sampling/cuda/short_rows.cuh", name)
    rows, vocab, lanes = arguments.rows, arguments.vocab, 1
    enough = tuning.SHORT_THREADS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors
    while lanes < tuning.MAX_SHORT_THREADS and vocab > lanes * (
        most_items if rows * lanes >= enough else tuning.MIN_SHORT_ITEMS
    ):
        lanes *= 2
    items, threads = ceil_div(vocab, lanes) | 1, lanes if lanes > 32 else tuning.SHORT_THREADS
    grid = _grid(ceil_div(rows * lanes, threads))
    plan.launch(
        kernel, arguments._replace(lanes=lanes, items=items), grid, threads, shared=4 * threads * items, pdl=True
    )


def _launch_clusters(
    plan: Plan, file: str, name: str, stage: str, ranked: DeviceArray, arguments: SampleArguments | ScoreArguments
) -> None:
    """Launches a kernel that gives each row a cluster, which keeps the chunk maxima of a row of `ranked`."""
    (kernel,) = plan.gpu.load(f"sampling/cuda/{file}.cuh", name)
    sample = arguments.sample if isinstance(arguments, ScoreArguments) else arguments
    vectors = max(1, sample.vocab * ranked.dtype.size // 16)
    storage = SHARED_STORAGE_BYTES + (0 if stage in ("NoStage", _NO_EDITS) else EDIT_STORAGE_BYTES)
    cluster = _cluster_size(
        plan.gpu, kernel, sample.rows, vectors, lambda size: _shared_memory(plan.gpu, size, vectors, storage)[1]
    )
    batches, shared = _shared_memory(plan.gpu, cluster, vectors, storage)
    spilled = max(0, sample.stage.bias_ids.width - tuning.SHARED_BIASES) * stage.endswith("true>")
    memory = plan.scratch(sample.rows * cluster * spilled * BIAS_ENTRY_BYTES)
    sample = sample._replace(batches=batches, stage=sample.stage._replace(spilled_biases=memory if spilled else None))
    arguments = arguments._replace(sample=sample) if isinstance(arguments, ScoreArguments) else sample
    plan.launch(
        kernel, arguments, _grid(sample.rows * cluster), tuning.THREADS, shared=shared, cluster=cluster, pdl=True
    )


def _cluster_size(gpu: Gpu, kernel: Kernel, rows: int, vectors: int, shared_for: Callable[[int], int]) -> int:
    """Gives a row as many blocks as have work to do and get a multiprocessor to themselves."""
    cluster = tuning.MAX_CLUSTER if gpu.arch >= 90 else 1
    while cluster > 1:
        shared = shared_for(cluster)
        together = max(1, kernel.resident_blocks(tuning.THREADS, shared) // gpu.multiprocessors)
        has_work = vectors >= cluster * _VECTORS_PER_BATCH // 4
        if has_work and together * rows * cluster <= kernel.resident_blocks(tuning.THREADS, shared, cluster):
            break
        cluster //= 2
    return cluster


def _shared_memory(gpu: Gpu, cluster: int, vectors: int, storage: int) -> tuple[int, int]:
    """Returns a block's batches of chunk maxima, and its bytes. Sorting the candidates reuses the maxima's memory."""
    room = max(gpu.max_shared // tuning.BLOCKS_PER_MULTIPROCESSOR - storage, _CANDIDATE_BYTES)
    batches = min(ceil_div(vectors, cluster * _VECTORS_PER_BATCH), tuning.MAX_BATCHES, room // _BATCH_BYTES)
    return batches, storage + max(batches * _BATCH_BYTES, _CANDIDATE_BYTES)
