"""Plans `unique` for a GPU."""

from __future__ import annotations

from keysift.core.operation import ceil_div
from keysift.cuda.plan import DeviceArray, Plan, Scalar
from keysift.hashing import ops, tuning
from keysift.hashing.cuda import arguments as structs
from keysift.hashing.cuda.arguments import NO_VALUES, RECORD_BYTES, SKETCH_BYTES, Batch, Bins, Partition
from keysift.hashing.cuda.launches import launch_cooperative, launch_looping, launch_sketch, reserve_ranks, table_type
from keysift.hashing.cuda.partition import Record, plan_partition, reserve_bins

_NO_BINS = Bins(records=None, cursors=None, size=0, room=0)


def plan_unique(
    plan: Plan, options: ops.UniqueOptions, keys: DeviceArray, distinct: DeviceArray, index: DeviceArray | None,
    inverse: DeviceArray | None, counts: DeviceArray | None, found: DeviceArray, seed: Scalar,
) -> None:  # fmt: skip
    schema, n = options.schema, keys.size // options.schema.key_width
    if n == 0:
        return plan.fill(found, 0, found.nbytes)
    kind = table_type(schema, short_hash=schema.key_width * schema.key.size <= 4)
    most, words, record = distinct.shape[0], ceil_div(n, 32), Record.of(schema, has_position=True)
    slots = max(2 * most, min(32 * most, tuning.UNIQUE_SPARSE_SLOTS, 3 * n))
    cached_slots = int(tuning.UNIQUE_CACHE_SHARE * plan.gpu.l2_bytes / 8)
    links_bytes, is_surveyed = 128 * words if inverse or counts else 0, slots > cached_slots

    survey, repeats, repeated = plan.scratch(RECORD_BYTES), plan.scratch(4 * words), plan.scratch(4 * words)
    sketch, partition = plan.scratch(SKETCH_BYTES) if is_surveyed else None, None
    if is_surveyed and not schema.wide:
        budget = tuning.BIN_BYTES_PER_KEY * n - sum(array.nbytes for array in (distinct, index, counts) if array)
        regions = ceil_div(n, tuning.UNIQUE_KEYS_PER_REGION)
        partition = reserve_bins(plan, n, regions, record, budget, at_least=links_bytes + 8 * slots)
        assert partition is None or partition.regions.room <= tuning.UNIQUE_ROOM
    # The bins of the groups are done with before the links are written, and all bins before the slots are.
    links = (partition and partition.groups.records) or plan.scratch(links_bytes + 8 * slots)
    tallies = counts and (counts if counts.nbytes >= 4 * slots else plan.scratch(4 * slots))
    if is_surveyed:
        plan.fill(survey, 0, links.offset - survey.offset)

    batch = Batch(keys=keys, mask=None, size=n)
    arguments = structs.UniqueArguments(
        batch=batch, seed=seed, survey=survey, repeats=repeats, repeated=repeated, links=links, tallies=tallies,
        ranks=reserve_ranks(plan, n), slots=links + links_bytes, most_slots=slots, sketch=sketch,
        partition=partition or Partition(job=None, groups=_NO_BINS, regions=_NO_BINS, shift=0),
        bulk_from=max(cached_slots // tuning.UNIQUE_SLOTS_PER_ESTIMATE, n // tuning.UNIQUE_MOST_REPEATS),
        keys=distinct, firsts=index, inverse=inverse, counts=counts, distinct=found,
    )  # fmt: skip
    if sketch:
        launch_sketch(plan, "unique.cuh", f"survey_keys<{kind}>", arguments, n)
    if partition:
        plan_partition(plan, kind, record, structs.PartitionArguments(batch, NO_VALUES, partition))
        name = f"deduplicate_regions<{kind}, {record.cuda}>"
        launch_looping(plan, "unique.cuh", name, arguments, partition.regions.size, tuning.THREADS)
    return launch_cooperative(plan, "unique.cuh", f"unique<{kind}>", arguments, n, None if sketch else survey)
