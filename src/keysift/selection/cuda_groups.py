"""Plans top-k of unsorted groups on a GPU: a radix sort makes rows of them (`grouping.cuh`)."""

from __future__ import annotations

import math

from keysift.core.dtypes import SIGNED, UNSIGNED
from keysift.core.operation import Layout, Plan, Spec, ceil_div
from keysift.cuda.gpu import Gpu, Launch
from keysift.selection.cuda import Shape, plan_selection
from keysift.selection.operations import Options

_THREADS, _DIGIT_BITS = 512, 8
# Of each array, for each thread of a tile. Tiles are large, since a write to part of a line costs a read as well.
_THREAD_BYTES = 64


def plan_groups(gpu: Gpu, options: Options, groups: Spec, scores: Spec, row_k: Spec | None) -> Plan:
    count, edges, heads = options[3], groups.size, math.prod(scores.shape[1:])
    width = options[0] if options[2] else 0
    shape = Shape(count, edges, heads, width, scores.dtype, None, row_k.dtype if row_k else None, grouped=True)
    position_bytes = shape.position_bytes
    selection = plan_selection(gpu, options, shape._replace(row_ptr=SIGNED[position_bytes]))

    position, score = UNSIGNED[position_bytes].cuda, UNSIGNED[scores.dtype.size].cuda
    rounds = _THREAD_BYTES // max(position_bytes, scores.dtype.size)
    path, tiles = "selection/grouping.cuh", ceil_div(edges, _THREADS * rounds)
    sum_counts, find_rows = gpu.load(path, f"sum_counts<{position}>", f"find_rows<{position}>")
    find = find_rows.configure(ceil_div(count + 1, 4 * 256), 256)
    passes: list[tuple[Launch, Launch, Launch, int, int]] = []
    shift = 0
    for left in range(ceil_div(max(count.bit_length(), 1), _DIGIT_BITS), 0, -1):
        bits = ceil_div(count.bit_length() - shift, left)
        types = f"{position if passes else groups.dtype.cuda}, {position}, {rounds}"
        count_digits, move_edges = gpu.load(path, f"count_digits<{types}>", f"move_edges<{types}, {score}>")
        add_up = sum_counts.configure(1 << bits, min(1024, 32 * max(1, ceil_div(tiles, 256))))
        move = move_edges.configure(tiles, _THREADS, shared=_THREADS * _THREAD_BYTES)
        passes.append((count_digits.configure(tiles, _THREADS), add_up, move, shift, bits))
        shift += bits

    # One head's scores travel with the edges. Several stay where they are, and are read through `origin`.
    layout, carried = Layout(), heads == 1
    sizes = edges * position_bytes, edges * position_bytes, edges * scores.dtype.size * carried
    copies = [[layout.add(size) for size in sizes] for _ in passes[:2]]
    counts, totals, row_ptr = (layout.add(size * position_bytes) for size in (tiles << _DIGIT_BITS, 256, count + 1))
    selection_space = layout.add(selection.workspace)

    def launch(stream: int, workspace: int, ids: int, scores: int, row_k: int, out: int, indices: int) -> None:
        origin, moved = 0, scores
        for number, (count_tiles, add_up, move, shift, bits) in enumerate(passes):
            this_pass = ids, workspace + counts, workspace + totals, edges, count, shift, bits
            targets = [workspace + offset for offset in copies[number % 2]]
            count_tiles(stream, *this_pass)
            add_up(stream, workspace + counts, workspace + totals, tiles)
            move(stream, *this_pass, origin, moved if carried else 0, *targets)
            ids, origin, moved = targets
        find(stream, ids, workspace + row_ptr, edges, count)
        arrays = workspace + row_ptr, moved if carried else scores, row_k, out, indices, origin
        selection.launch(stream, workspace + selection_space, *arrays)

    return Plan(launch, layout.nbytes)
