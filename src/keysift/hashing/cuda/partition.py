"""Plans the radix partition of a batch by region."""

from __future__ import annotations

import math
from typing import NamedTuple

from keysift.core.operation import ceil_div
from keysift.cuda.plan import Plan
from keysift.hashing import tuning
from keysift.hashing.cuda.arguments import RECORD_BYTES, Bins, Partition, PartitionArguments
from keysift.hashing.cuda.launches import launch_looping
from keysift.hashing.geometry import Schema
from keysift.hashing.tuning import THREADS


class Record(NamedTuple):
    """Counts the 32-bit words of what is sorted for each position."""

    key: int
    value: int
    position: int

    @classmethod
    def of(cls, schema: Schema, value_bytes: int = 0, has_position: bool = False) -> Record:
        return cls(ceil_div(schema.key_width * schema.key.size, 4), ceil_div(value_bytes, 4), int(has_position))

    def padded_for(self, regions: int) -> Record:
        """The third of three words lies in an array of its own, whose runs grow too short once there are many bins."""
        is_padded = sum(self) == 3 and regions >= tuning.PADDED_REGIONS
        return self._replace(position=self.position + is_padded)

    @property
    def cuda(self) -> str:
        return f"Record<{self.key}, {self.value}, {self.position}>"


def reserve_bins(plan: Plan, n: int, regions: int, record: Record, budget: float, at_least: int) -> Partition | None:
    """Returns bins within `budget` bytes if there are any. They begin `at_least` bytes, with those of the groups."""
    shift, size = ((regions - 1).bit_length() + 1) // 2, 4 * sum(record)
    groups = ceil_div(regions, 1 << shift)
    # Distinct keys stay within five standard deviations of the mean.
    of_group, of_region = (mean + 5 * math.sqrt(mean) for mean in (n * 2**shift / regions, n / regions))
    stretch = min(tuning.BIN_STRETCH, budget / (size * (groups * (of_group + 8) + regions * (of_region + 8))))
    if stretch < 1 or n >= 2**31 or regions > tuning.MAX_BINS**2:
        return None
    group_room, region_room = (8 * math.ceil(room * stretch / 8) for room in (of_group, of_region))
    job, cursors = plan.scratch(RECORD_BYTES), plan.scratch(4 * (groups + regions))
    records = plan.scratch(max(at_least, size * (groups * group_room + regions * region_room)))
    by_group = Bins(records=records, cursors=cursors, size=groups, room=group_room)
    by_region = Bins(records + size * groups * group_room, cursors + 4 * groups, size=regions, room=region_room)
    return Partition(job=job, groups=by_group, regions=by_region, shift=shift)


def plan_partition(plan: Plan, kind: str, record: Record, arguments: PartitionArguments) -> None:
    groups, items, staged = arguments.partition.groups, tuning.PARTITION_ITEMS[sum(record)], 4 * sum(record)
    while items * THREADS * staged + 9 * tuning.MAX_BINS > plan.gpu.max_shared:
        items //= 2
    tile = items * THREADS
    for bins, second, tiles in (
        (groups.size, "false", ceil_div(arguments.batch.size, tile)),
        (1 << arguments.partition.shift, "true", groups.size * ceil_div(groups.room, tile)),
    ):
        name = f"radix_partition<{kind}, {record.cuda}, {items}, {ceil_div(bins, THREADS)}, {second}>"
        launch_looping(plan, "partition.cuh", name, arguments, tiles, THREADS, tile * staged)
