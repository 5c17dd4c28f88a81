"""The vendors' top-k kernels: CUB, RAFT, DeepSelect and SGLang, each in every variant that suits a shape."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks import harness
from benchmarks.drivers import Driver

TYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}
WORKSPACE_BYTES = 8 * 2**30
RAFT_FLAGS = "-DRAFT_SYSTEM_LITTLE_ENDIAN=1 -DRAFT_LOG_ACTIVE_LEVEL=RAPIDS_LOGGER_LOG_LEVEL_INFO"
RAFT_FILES = ("RAFT_INCLUDE", "raft/matrix/detail/select_radix.cuh"), ("RAFT_LIB", ("rapids_logger", "rmm"))
DEEPSELECT_FLAGS = "--use_fast_math --ftz=false -Xptxas=--register-usage-level=10"
# These are DeepSelect's own tunings for many rows, by type and greatest k.
DEEPSELECT_TUNINGS = {
    ("f32", 512): ["512,512,1,8192,4096,3"],
    ("f32", 4096): ["4096,256,1,4096,4096,3"],
    ("bf16", 512): ["512,256,2,4096,4096,4", "512,256,3,4096,2048,2"],
    ("bf16", 4096): ["4096,512,1,8192,4096,3"],
}


class Shape(NamedTuple):
    rows: int
    length: int
    """For CSR rows, a bound on the longest."""
    k: int
    dtype: torch.dtype = torch.float32
    csr: bool = False


class Kernel(NamedTuple):
    peer: str
    setting: str
    driver: Driver
    variant: int
    sorts: bool


def kernels(shape: Shape) -> Iterator[Kernel]:
    rows, length, k, dtype, csr = shape
    if k > 2048:
        return
    kind = TYPES[dtype]
    value = f"-DKS_VALUE={kind}"
    if rows * length < 2**31 and length <= 2**21:
        flags = f"{value} -DKS_LEN={length} -DKS_TOP={k}" + " -DKS_CSR" * csr
        cub = Driver("cub_topk.cu", flags, ("CCCL_INCLUDE", "cub/device/device_batched_topk.cuh"))
        yield Kernel("CUB", "unsorted", cub, 0, False)
        yield Kernel("CUB", "sorted", cub, 1, True)
    if not csr and 1024 <= length < 2**23:
        for tuning in DEEPSELECT_TUNINGS[kind, 512 if k <= 512 else 4096]:
            flags = f"{value} {DEEPSELECT_FLAGS} -DKS_TUNING=" + tuning.replace(",", r"\,")
            flags += " -DKS_BF16" * (kind == "bf16")
            deep = Driver("deepselect.cu", flags, ("DEEPSELECT_INCLUDE", "structs.h"), hopper_only=True)
            yield Kernel("DeepSelect", f"unsorted, {tuning}", deep, 0, False)
            if kind == "f32":
                yield Kernel("DeepSelect", f"sorted, {tuning}", deep, 1, True)
        flags = f"{value} -DSGL_CUDA_ARCH=900 -DSGL_TOPK_MODE=1" + " -DSGL_TOPK_SCORE_BF16" * (kind == "bf16")
        sglang = Driver("sglang.cu", flags, ("SGLANG_INCLUDE", "topk_v2_kernels.cuh"), hopper_only=True)
        yield Kernel("SGLang", "a block a row", sglang, 0, False)
        if rows <= 256:
            yield Kernel("SGLang", "a cluster a row", sglang, 1, False)
    if kind == "f32":
        flags = f"{value} {RAFT_FLAGS} -DKS_LAYOUT={'csr' if csr else 'dense'}_layout"
        if length >= 1024 and rows * length < 2**31:  # Its buffers are as long as the longest row, for every row.
            radix = Driver("raft.cu", flags, *RAFT_FILES)
            yield Kernel("RAFT", "radix", radix, 0, False)
            if length > 16384:
                yield Kernel("RAFT", "radix, last filter unfused", radix, 1, False)
        for name in ("filtered", "distributed_ext", "immediate") if k <= 256 else ():
            warp_sort = Driver("raft.cu", f"{flags} -DKS_WARP=warp_sort_{name}", *RAFT_FILES)
            yield Kernel("RAFT", f"warp sort, {name}", warp_sort, 0, True)


def sorter(dtype: torch.dtype) -> Driver:
    return Driver("sort_winners.cu", f"-DKS_VALUE={TYPES[dtype]}")


def drivers(shape: Shape) -> list[Driver]:
    return [sorter(shape.dtype), *(kernel.driver for kernel in kernels(shape))]


def add_to(result: harness.Result, shape: Shape, row_ptr, inputs, expected, in_order: bool = True) -> None:
    """Adds each peer's best time on `inputs`. `expected` holds the sorted winners of the first of them."""
    settings = {}
    for kernel in kernels(shape):
        measure = functools.partial(_time, kernel, shape, row_ptr, inputs, expected, in_order)
        settings.setdefault(kernel.peer, {})[kernel.setting] = measure
    for peer, measures in settings.items():
        result.beside_best(peer, measures)


def _time(kernel: Kernel, shape: Shape, row_ptr, inputs, expected, in_order: bool) -> float:
    rows, length, k, dtype, csr = shape
    # The padding of short rows is written here, and is not timed.
    values, sorted_values = (inputs[0].new_full((rows, k), -math.inf) for _ in range(2))
    indices, sorted_indices = (row_ptr.new_full((rows, k), -1, dtype=torch.int32) for _ in range(2))
    workspace = row_ptr.new_empty(WORKSPACE_BYTES if kernel.peer in ("CUB", "RAFT") else 0, dtype=torch.uint8)
    extents = row_ptr.diff().int() if kernel.peer == "SGLang" else row_ptr.int() if csr else 0
    indices_only, then_sort = kernel.peer == "SGLang" and not in_order, in_order and not kernel.sorts
    sort = sorter(dtype)

    def select(scores):
        outputs = 0 if indices_only else values, indices
        kernel.driver.call(
            "topk", scores, extents, *outputs, rows, length, k, kernel.variant, workspace, len(workspace)
        )
        if then_sort:
            sort.call("sort", values, indices, sorted_values, sorted_indices, rows, k)

    select(inputs[0])
    if in_order:
        winners = (sorted_values, sorted_indices) if then_sort else (values, indices)
    else:
        found = inputs[0].gather(1, indices.long().clamp(0, length - 1)) if indices_only else values
        found, order = found.sort(descending=True, stable=True)
        winners = found, indices.gather(1, order)
    _check(*winners, row_ptr, inputs[0].flatten(), expected)
    return harness.gpu_time([functools.partial(select, scores) for scores in inputs], budget=0.01)


def _check(values, indices, row_ptr, scores, expected) -> None:
    """The indices count from each row's start, and ties may fall either way."""
    lengths, columns = row_ptr.diff()[:, None], torch.arange(values.shape[1], device=values.device)
    valid = columns < lengths
    assert torch.equal(values[valid], expected[valid]), "wrong values"
    assert ((indices >= 0) & (indices < lengths))[valid].all(), "indices out of range"
    assert torch.equal(scores[(indices + row_ptr[:-1, None])[valid]], expected[valid]), "wrong indices"
    assert torch.where(valid, indices, columns).sort().values.diff().all(), "repeated indices"
