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
    TileArguments,
)
from keysift.sampling.options import (
    ANY_FILTER,
    FILTER,
    FILTERED_LOGPROBS,
    MATRICES,
    NO_FILTER,
    ONLY_TOP_P,
    TOKENS,
    Call,
    Inputs,
    Options,
)

_VECTORS_PER_BATCH = tuning.CHUNKS_PER_BATCH * tuning.THREADS
_BATCH_BYTES = 16 * tuning.THREADS
_CANDIDATE_BYTES = 8 * tuning.MAX_CANDIDATES
_MAX_GRID = 1 << 30
_SCALES = {"logits": "LogitScale", "probs": "ProbabilityScale"}
_ESTIMATED = {"logits": (NO_FILTER,), "probs": (NO_FILTER, ONLY_TOP_P)}
"""Estimates serve these filters. Top-p on logits loses more by its further attempts on flat rows than it gains."""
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

    are_many_and_short = _is_short(plan.gpu, whole, is_filtered=True)
    if call.is_scored:
        is_filtered = options.job == FILTERED_LOGPROBS
        stage = stage if is_filtered else _stage_type(Inputs(inputs.values, allowed=inputs.allowed))
        score = ScoreArguments(whole, *outputs[2:5], top_count=options.top_count or 0, is_filtered=is_filtered)
        if are_many_and_short and min(score.top_count, whole.vocab) <= tuning.MAX_SHORT_TOP_COUNT:
            _launch_short(plan, "logprobs", f"score_short_rows<{values}, {stage}>", tuning.SHORT_ITEMS, score)
        else:
            _launch_clusters(plan, "logprobs", f"score_rows<{values}, {stage}>", stage, inputs.values, score)
    if inputs.draft_values:
        types = f"<{values}, {stage}, {inputs.draft_values.dtype.cuda}, {_SCALES[options.draft_name]}>"
        if are_many_and_short:
            _launch_short(plan, "drafts", f"judge_short_drafts{types}", tuning.SHORT_ITEMS, whole, layers=2)
        else:
            _launch_clusters(plan, "drafts", f"judge_drafts{types}", stage, inputs.draft_values, whole)
    if inputs.drafts:
        (kernel,) = plan.gpu.load("sampling/cuda/chains.cuh", "follow_chains")
        chains = ChainArguments(whole.stage.drafts, outcomes, outputs.tokens, outputs.lengths, whole.token_bytes)
        plan.launch(kernel, chains, ceil_div(chains.drafts.rows, 128), 128, pdl=True)


def _launch_draw(plan: Plan, call: Call, stage: str, arguments: SampleArguments) -> None:
    options, values, vocab = call.options, call.inputs.values, arguments.vocab
    form = f"{values.dtype.cuda}, {_SCALES[options.name]}, {call.draw_job}"
    has_filters = options.filters != NO_FILTER
    only_scales = stage == "NoStage" and options.job == FILTER and not has_filters
    is_long = vocab >= tuning.TILED_VOCAB and (arguments.rows - 1) * tuning.TILED_SHARE < plan.gpu.multiprocessors
    if stage == "NoStage" and not has_filters and vocab <= tuning.TINY_VOCABS[0 if only_scales else -1]:
        size = min(size for size in tuning.TINY_VOCABS if size >= vocab)
        (kernel,) = plan.gpu.load("sampling/cuda/tiny_rows.cuh", f"sample_tiny_rows<{form}, {size}>")
        grid = _grid(ceil_div(arguments.rows, tuning.SHORT_THREADS))
        plan.launch(kernel, arguments, grid, tuning.SHORT_THREADS, pdl=True)
    elif _is_short(plan.gpu, arguments, has_filters):
        name = f"sample_short_rows<{form}, {options.over}, {stage}, {str(has_filters).lower()}>"
        items = tuning.UNFILTERED_SHORT_ITEMS if vocab > 2 * tuning.UNFILTERED_SHORT_ITEMS else tuning.SHORT_ITEMS
        items = tuning.FILTERED_SHORT_ITEMS if has_filters else items
        _launch_short(plan, "short_rows", name, tuning.SCALED_SHORT_ITEMS if only_scales else items, arguments)
    elif only_scales and options.name == "logits":
        _launch_tiles(plan, [f"divide_tiles<{values.dtype.cuda}, {launch}>" for launch in range(2)], arguments)
    elif only_scales and is_long:
        _launch_tiles(plan, [f"normalize_tiles<{values.dtype.cuda}, {launch}>" for launch in range(3)], arguments)
    elif stage == "NoStage" and options.job == TOKENS and options.filters in _ESTIMATED[options.name]:
        name = f"sample_by_estimates<{values.dtype.cuda}, {_SCALES[options.name]}, {str(has_filters).lower()}>"
        (kernel,) = plan.gpu.load("sampling/cuda/estimates.cuh", name)
        shared, vectors = ESTIMATE_STORAGE_BYTES, vocab * values.dtype.size // 16
        cluster = _cluster_size(plan.gpu, kernel, arguments.rows, vectors, lambda _: shared, has_filters)
        grid = _grid(arguments.rows * cluster)
        plan.launch(kernel, arguments, grid, tuning.THREADS, shared=shared, cluster=cluster, pdl=True)
    else:
        filters = max(options.filters, ONLY_TOP_P) if stage == "NoStage" else ANY_FILTER
        name = f"sample_rows<{form}, {options.over}, {stage}, {filters}>"
        work = tuning.FILTER_WORK if options.job == FILTER else 1
        is_uneven = options.filters == ONLY_TOP_P or bool(call.inputs.counts)
        _launch_clusters(plan, "kernels", name, stage, values, arguments, work, is_uneven)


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
        default_token=scalars.default, period=call.period, reciprocal=(2**64 - 1) // max(1, call.period),
        vocab=inputs.values.shape[-1],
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


def _is_short(gpu: Gpu, sample: SampleArguments, is_filtered: bool) -> bool:
    """One warp applies a short row's biases, and its quickselect pays only if there are many rows."""
    rows, vocab = sample.rows, sample.vocab
    if sample.stage.bias_ids.width > tuning.MAX_SHORT_BIASES:
        return False
    if not is_filtered:
        return bool(vocab <= tuning.MAX_SHORT_VOCAB)
    return bool(
        vocab <= tuning.MAX_FILTERED_SHORT_VOCAB and rows > tuning.FEW_ROWS_PER_MULTIPROCESSOR * gpu.multiprocessors
    )


def _launch_short(
    plan: Plan, file: str, name: str, most_items: int, arguments: SampleArguments | ScoreArguments, layers: int = 1
) -> None:
    """Launches a kernel that keeps `layers` rows for each draw in shared memory."""
    (kernel,) = plan.gpu.load(f"sampling/cuda/{file}.cuh", name)
    sample = arguments.sample if isinstance(arguments, ScoreArguments) else arguments
    rows, vocab, lanes, biases = sample.rows, sample.vocab, 1, sample.stage.bias_ids.width
    enough = tuning.SHORT_THREADS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors
    while lanes < tuning.MAX_SHORT_THREADS and max(vocab, biases * (lanes < 32)) > lanes * (
        most_items if rows * lanes >= enough else tuning.MIN_SHORT_ITEMS
    ):
        lanes *= 2
    items, threads = ceil_div(vocab, lanes) | 1, lanes if lanes > 32 else tuning.SHORT_THREADS
    grid = _grid(ceil_div(rows * lanes, threads))
    sample = sample._replace(lanes=lanes, items=items)
    arguments = arguments._replace(sample=sample) if isinstance(arguments, ScoreArguments) else sample
    plan.launch(kernel, arguments, grid, threads, shared=4 * layers * threads * items, pdl=True)


def _launch_tiles(plan: Plan, names: list[str], sample: SampleArguments) -> None:
    threads = tuning.TILE_THREADS
    filling = ceil_div(tuning.TILES_PER_MULTIPROCESSOR * plan.gpu.multiprocessors, max(1, sample.rows))
    tiles = min(filling, ceil_div(sample.vocab + 31, threads * tuning.TILE_LOADS), tuning.MAX_TILES)
    arguments = TileArguments(sample, tiles, *(plan.scratch(8 * sample.rows * tiles) for _ in range(2)))
    for kernel in plan.gpu.load("sampling/cuda/unfiltered.cuh", *names):
        plan.launch(kernel, arguments, sample.rows * tiles, threads, pdl=True)


def _launch_clusters(
    plan: Plan, file: str, name: str, stage: str, ranked: DeviceArray, arguments: SampleArguments | ScoreArguments,
    work: int = 1, is_uneven: bool = False,
) -> None:  # fmt: skip
    """Launches a kernel that gives each row a cluster, which keeps the chunk maxima of a row of `ranked`."""
    (kernel,) = plan.gpu.load(f"sampling/cuda/{file}.cuh", name)
    sample = arguments.sample if isinstance(arguments, ScoreArguments) else arguments
    vectors = max(1, sample.vocab * ranked.dtype.size // 16)
    storage = SHARED_STORAGE_BYTES + (0 if stage in ("NoStage", _NO_EDITS) else EDIT_STORAGE_BYTES)

    def shared_for(size: int) -> int:
        return _shared_memory(plan.gpu, size, vectors, storage)[1]

    cluster = _cluster_size(plan.gpu, kernel, sample.rows, work * vectors, shared_for, is_uneven)
    batches, shared = _shared_memory(plan.gpu, cluster, vectors, storage)
    spilled = max(0, sample.stage.bias_ids.width - tuning.SHARED_BIASES) * stage.endswith("true>")
    memory = plan.scratch(sample.rows * cluster * spilled * BIAS_ENTRY_BYTES)
    sample = sample._replace(batches=batches, stage=sample.stage._replace(spilled_biases=memory if spilled else None))
    arguments = arguments._replace(sample=sample) if isinstance(arguments, ScoreArguments) else sample
    plan.launch(
        kernel, arguments, _grid(sample.rows * cluster), tuning.THREADS, shared=shared, cluster=cluster, pdl=True
    )


def _cluster_size(
    gpu: Gpu, kernel: Kernel, rows: int, vectors: int, shared_for: Callable[[int], int], is_uneven: bool
) -> int:
    """Gives a row as many blocks as have work to do and get a multiprocessor to themselves, or if uneven, share one."""
    cluster = 1 if gpu.arch < 90 else tuning.MAX_CLUSTER // (1 if vectors >= tuning.LARGEST_CLUSTER_VECTORS else 2)
    while cluster > 1:
        shared, blocks = shared_for(cluster), rows * cluster
        together = max(1, kernel.resident_blocks(tuning.THREADS, shared) // gpu.multiprocessors)
        resident = kernel.resident_blocks(tuning.THREADS, shared, cluster)
        fits = blocks <= min(resident, gpu.multiprocessors) if is_uneven else together * blocks <= resident
        evens_out = is_uneven and cluster == 2 and rows <= tuning.UNEVEN_ROWS_PER_MULTIPROCESSOR * gpu.multiprocessors
        if vectors >= cluster * _VECTORS_PER_BATCH // 4 and (fits or evens_out):
            break
        cluster //= 2
    return cluster


def _shared_memory(gpu: Gpu, cluster: int, vectors: int, storage: int) -> tuple[int, int]:
    """Returns a block's batches of chunk maxima, and its bytes. Sorting the candidates reuses the maxima's memory."""
    room = max(gpu.max_shared // tuning.BLOCKS_PER_MULTIPROCESSOR - storage, _CANDIDATE_BYTES)
    batches = min(ceil_div(vectors, cluster * _VECTORS_PER_BATCH), tuning.MAX_BATCHES, room // _BATCH_BYTES)
    return batches, storage + max(batches * _BATCH_BYTES, _CANDIDATE_BYTES)
