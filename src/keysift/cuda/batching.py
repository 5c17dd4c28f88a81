"""Plans a batch of calls with the launches of one.

One element is planned for its share of the GPU. Each of its launches then gets a third axis of blocks, and a kernel
that first moves the addresses in its argument to that element's arrays and workspace.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from keysift.core import batching
from keysift.core.operation import Operation, ceil_div
from keysift.cuda import headers
from keysift.cuda.gpu import Gpu, Kernel
from keysift.cuda.plan import FIRST_ARRAY, WORKSPACE, Address, Copy, Fill, Launch, Plan, Pointer

_MAX_PLANES = 65535
_ALIGNMENT = 16
"""Kernels may rely on an output's being aligned to this, or to its size if that is less."""
_LEAST_L2_BYTES = 1 << 20
_COPY_THREADS = 256


@headers.struct
class StridedCopy(NamedTuple):
    target: Annotated[Pointer, "u8*"]
    target_stride: int
    nbytes: int
    elements: int
    source: Annotated[Pointer, "const u8*"] = None
    source_stride: int = 0
    byte: int = 0
    """It fills the target where there is no source."""


class _Share(Gpu):
    """What each of several elements may take of a GPU. That is never less than one block."""

    def __init__(self, gpu: Gpu, elements: int) -> None:
        self.arch, self.max_shared, self.whole, self.elements = gpu.arch, gpu.max_shared, gpu, elements
        self.multiprocessors = max(1, gpu.multiprocessors // elements)
        self.l2_bytes = max(_LEAST_L2_BYTES, gpu.l2_bytes // elements)

    def load(self, path: str, *kernels: str) -> tuple[Kernel, ...]:
        pairs = zip(kernels, self.whole.load(path, *kernels), strict=True)
        return tuple(_SharedKernel(path, name, kernel, self.elements) for name, kernel in pairs)


class _SharedKernel(Kernel):
    def __init__(self, path: str, name: str, whole: Kernel, elements: int) -> None:
        self.path, self.name, self.whole, self.elements = path, name, whole, elements
        self.argument_bytes = whole.argument_bytes

    def resident_blocks(self, block: int, shared: int = 0, cluster: int = 1) -> int:
        blocks = self.whole.resident_blocks(block, shared, cluster) // self.elements
        return max(1, blocks) if cluster == 1 else blocks - blocks % cluster


def plan_batch(plan: Plan, batch: batching.BatchOptions, *arguments: Any) -> None:
    if not batch.size:
        return
    operation, inputs = Operation.named[batch.operation], batching.elements(arguments, batch.mapped)
    one = Plan(_Share(plan.gpu, batch.size), operation, batch.options, *inputs)
    specs = zip((*inputs, *one.outputs), (*batch.mapped, *[True] * len(one.outputs)), strict=True)
    strides = {at: spec.nbytes for at, (spec, mapped) in enumerate(specs, FIRST_ARRAY) if spec and mapped}
    strides[WORKSPACE] = one.workspace
    steps = [_for_each_element(plan.gpu, step, strides) if isinstance(step, Launch) else step for step in one.steps]

    # A batch that one grid cannot hold goes in waves, which take turns with the workspace.
    wave = min(batch.size, _MAX_PLANES, *[_most_planes(step) for step in steps if isinstance(step, Launch)])
    staged = {WORKSPACE: (plan.scratch(wave * one.workspace), one.workspace)}
    for at, spec in enumerate(one.outputs, FIRST_ARRAY + len(inputs)):
        if spec and spec.nbytes % (alignment := min(_ALIGNMENT, 1 << (spec.nbytes - 1).bit_length())):
            stride = ceil_div(spec.nbytes, alignment) * alignment
            staged[at] = plan.scratch(wave * stride), stride
    for first in range(0, batch.size, wave):
        places = {at: (Address(at, first * stride), stride) for at, stride in strides.items()}
        elements = min(wave, batch.size - first)
        for step in steps:
            _add_step(plan, step, elements, places | staged)
        for at in staged.keys() - {WORKSPACE}:
            _add_copy(plan, StridedCopy(*places[at], strides[at], elements, *staged[at]))


def _for_each_element(gpu: Gpu, launch: Launch, strides: dict[int, int]) -> Launch:
    """Returns the launch with its kernel's batched twin, of which a multiprocessor holds as many blocks."""
    kernel: Any = launch.kernel
    moving = [at for at, word in enumerate(launch.arguments) if isinstance(word, Address) and word.source in strides]
    blocks = max(1, kernel.whole.resident_blocks(launch.block, launch.shared) // gpu.multiprocessors)
    name = f"for_each_element<{', '.join(map(str, ('&' + kernel.name, launch.block, blocks, *moving)))}>"
    # The blocks of one cluster run together anyway, so any number of such grids may follow one another.
    cooperative = launch.cooperative and launch.grid[0] * launch.grid[1] > launch.cluster
    return launch._replace(kernel=gpu.load(kernel.path + headers.INLINED, name)[0], cooperative=cooperative)


def _most_planes(launch: Launch) -> int:
    if not launch.cooperative:
        return _MAX_PLANES
    resident = launch.kernel.resident_blocks(launch.block, launch.shared, launch.cluster)
    return max(1, resident // (launch.grid[0] * launch.grid[1]))


def _add_step(plan: Plan, step: Launch | Fill | Copy, elements: int, places: dict[int, tuple[Address, int]]) -> None:
    """`places` gives the first element's address and the stride, for each source that the elements do not share."""

    def place(address: Address) -> tuple[Address, int]:
        start, stride = places.get(address.source, (Address(address.source), 0))
        return start + address.offset, stride

    if isinstance(step, Launch):
        words = [place(word)[0] if isinstance(word, Address) else word for word in step.arguments]
        words += [place(word)[1] for word in step.arguments if isinstance(word, Address) and word.source in places]
        plan.steps.append(step._replace(arguments=words, planes=elements))
    elif isinstance(step, Copy):
        _add_copy(plan, StridedCopy(*place(step.target), step.nbytes, elements, *place(step.source)))
    elif place(step.target)[1] == step.nbytes:
        plan.fill(place(step.target)[0], step.byte, elements * step.nbytes)
    else:
        _add_copy(plan, StridedCopy(*place(step.target), step.nbytes, elements, byte=step.byte))


def _add_copy(plan: Plan, copy: StridedCopy) -> None:
    (kernel,) = plan.gpu.load("cuda/include/batch.cuh", "strided_copy")
    blocks = min(ceil_div(copy.elements * copy.nbytes, 4 * _COPY_THREADS), 4 * kernel.resident_blocks(_COPY_THREADS))
    plan.launch(kernel, copy, blocks, _COPY_THREADS)
