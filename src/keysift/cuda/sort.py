"""Plans the shared merge sort, for other planners to embed in their own."""

from __future__ import annotations

from typing import Annotated, Final, NamedTuple

from keysift.core.operation import ceil_div
from keysift.cuda.headers import struct
from keysift.cuda.plan import Address, Plan, Pointer

SORT_THREADS: Final = 256
_MAX_GRID_ROWS = 65535


@struct
class SortColumns(NamedTuple):
    keys: Annotated[Pointer, "Key*"]
    payloads: Annotated[Pointer, "Payload*"]


@struct
class SortArguments(NamedTuple):
    input: Annotated[SortColumns, "Columns"]
    output: Annotated[SortColumns, "Columns"]
    spare: Annotated[SortColumns, "Columns"]
    rows: int
    length: int
    live_lengths: Annotated[Pointer, "const i64*"]
    doublings: int
    """How many passes have doubled the runs before this one."""


def plan_sort(
    plan: Plan, source: SortColumns, target: SortColumns, *, rows: int, length: int, key_bytes: int,
    payload_bytes: int, live_lengths: Address | None = None,
) -> None:  # fmt: skip
    """Adds a stable, ascending sort of each row of unsigned keys and payloads, of 4 or 8 bytes each.

    Payloads of 0 bytes are none. The target may be the source. Without source payloads, a key's payload is its
    position in its row. `live_lengths` has one int64 for each row: only that many pairs at the row's start are sorted,
    and the rest is not touched.
    """
    pair_bytes = 2 * max(key_bytes, payload_bytes) if payload_bytes else key_bytes
    items = 11 if pair_bytes <= 8 else 7
    payload = f"u{8 * payload_bytes}" if payload_bytes else "NoPayload"
    types = f"<u{8 * key_bytes}, {payload}, {items}>"
    sort_tiles, merge_runs = plan.gpu.load("cuda/include/sort.cuh", f"sort_tiles{types}", f"merge_runs{types}")

    tiles = ceil_div(length, SORT_THREADS * items)
    passes = max(0, tiles - 1).bit_length()
    threads = min(SORT_THREADS, 32 * max(1, ceil_div(length, 32 * items)))
    shared = (threads * items + 1) * pair_bytes
    # Blocks loop over tiles, so that a row with few live pairs does not pay for a huge idle grid.
    grid = min(tiles, 32 * plan.gpu.multiprocessors), min(rows, _MAX_GRID_ROWS)
    spare_pairs = rows * length if passes else 0
    spare = SortColumns(keys=plan.scratch(spare_pairs * key_bytes), payloads=plan.scratch(spare_pairs * payload_bytes))
    arguments = SortArguments(
        input=source, output=target, spare=spare, rows=rows, length=length, live_lengths=live_lengths, doublings=0
    )
    plan.launch(sort_tiles, arguments, grid, threads, shared=shared)
    for number in range(passes):
        plan.launch(merge_runs, arguments._replace(doublings=number), grid, threads, shared=shared, pdl=True)
