"""Plans the sort, for other planners to embed in their own."""

from __future__ import annotations

from keysift.core.operation import Layout, Plan, ceil_div
from keysift.cuda.gpu import Gpu

_THREADS = 256
_MAX_GRID_ROWS = 65535


def plan_sort(gpu: Gpu, rows: int, length: int, key_bytes: int, payload_bytes: int) -> Plan:
    """A stable, ascending sort of each of `rows` rows of `length` unsigned keys and payloads, of 4 or 8 bytes each.
    Payloads of 0 bytes are none.

    The plan's launch is `launch(stream, workspace, keys, payloads, sorted_keys, sorted_payloads, lengths=0)`.
    The outputs may be the inputs. With `payloads=0`, a key's payload is its position in its row. `lengths` is the
    address of one int64 per row: only that many pairs at the row's start are sorted, and the rest is not touched.
    """
    pair_bytes = 2 * max(key_bytes, payload_bytes) if payload_bytes else key_bytes
    items = 11 if pair_bytes <= 8 else 7
    payload = f"u{8 * payload_bytes}" if payload_bytes else "NoPayload"
    arguments = f"<u{8 * key_bytes}, {payload}, {items}>"
    sort_tiles, merge_runs = gpu.load("cuda/include/sort.cuh", f"sort_tiles{arguments}", f"merge_runs{arguments}")

    tiles = ceil_div(length, _THREADS * items)
    passes = max(0, tiles - 1).bit_length()
    threads = min(_THREADS, 32 * max(1, ceil_div(length, 32 * items)))
    shared = (threads * items + 1) * pair_bytes
    # Blocks loop over tiles, so that a row with few live pairs does not pay for a huge idle grid.
    grid = min(tiles, 32 * gpu.multiprocessors), min(rows, _MAX_GRID_ROWS)
    start = sort_tiles.configure(grid, threads, shared=shared)
    join = merge_runs.configure(grid, threads, shared=shared, overlap=True)

    layout, spare_pairs = Layout(), rows * length if passes else 0
    spare_keys, spare_payloads = layout.add(spare_pairs * key_bytes), layout.add(spare_pairs * payload_bytes)

    def launch(
        stream: int, workspace: int, keys: int, payloads: int, sorted_keys: int, sorted_payloads: int, lengths: int = 0
    ) -> None:
        common = sorted_keys, sorted_payloads, workspace + spare_keys, workspace + spare_payloads, rows, length, lengths
        start(stream, keys, payloads, *common)
        for number in range(passes):
            join(stream, *common, number)

    return Plan(launch, layout.nbytes)
