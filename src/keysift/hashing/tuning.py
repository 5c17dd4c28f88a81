"""The numbers that decide only the speed of hashing. Those for the GPU were tuned on an NVIDIA H200."""

from typing import Final

THREADS: Final = 512
"""A block of a cooperative kernel, or of `radix_partition`, has this many threads."""
MAX_BLOCKS: Final = 2 * THREADS
WRITERS_PER_SM: Final = 3
"""A cooperative kernel leaves registers for this many blocks on a multiprocessor."""
PLAIN_THREADS: Final = 256
"""A block has this many threads where they work alone or by warps."""
REHASH_THREADS: Final = 256
PARTIAL_SUM_BITS: Final = 11
"""A block keeps two to this power of partial sums in shared memory, or half as many on a GPU that has less of it."""
SKETCH_THREADS: Final = 1024
SKETCH_KEYS_PER_THREAD = 8
BUILDERS: Final = 256
"""This many threads build one region."""
FOLD_AHEAD: Final = 16
"""A thread of `fold` has this many loads in flight. The next numbers say the same of other loops."""
SKETCH_AHEAD: Final = 4
BUILD_AHEAD: Final = 3
CLAIM_AHEAD: Final = 8
UNIQUE_AHEAD: Final = 2
WALK_AHEAD: Final = 4
MOVE_AHEAD: Final = 8
DECODE_AHEAD: Final = 4
ERASE_AHEAD: Final = 12
"""A short erase prefetches this many slots on either side of each key."""
COLUMNS_PER_WARP: Final = 256
"""A warp takes this many elements of a vector at a time."""

BULK_KEYS_PER_SM = 2500
"""This many keys for each multiprocessor pay for the extra launches of the bulk path."""
BULK_BYTES_PER_KEY, BULK_ERASE_BYTES_PER_KEY = 64, 128
"""Beyond those, an insert and an erase need a key for this many bytes of slots, to pay for the pass over them."""
BULK_SAMPLES: Final = 2048
BULK_REPEATED_SAMPLES: Final = 8
"""If more of the sampled keys than this come twice, the batch has so few distinct ones that their slots stay cached."""
MAX_BINS = 4 * THREADS
"""One pass of `radix_partition` sorts into at most this many bins."""
PARTITION_ITEMS = {1: 16, 2: 16, 3: 12, 4: 8, 5: 8}
"""Its threads hold this many records each, by the words of a record, or fewer where shared memory is short."""
PADDED_REGIONS = 1 << 14
"""From this many regions on, a record of three words is padded to four."""
BIN_BYTES_PER_KEY, BIN_STRETCH = 46.5, 1.23
"""Within these bytes for each key, bins get up to this multiple of the room that distinct keys need."""
MAX_CLUSTER, CLUSTER_WORK = 16, 8192
"""One cluster of up to this many blocks takes a job of up to this many elements."""
SPREAD_WORK = 128
"""Until each multiprocessor has a block, a block gets only this many, since its cache takes one address at a time."""
UNIQUE_SLOTS_PER_ESTIMATE: Final = 3
"""`unique` has this many slots for each key that it estimates to be distinct."""
UNIQUE_SPARSE_SLOTS: Final = 1 << 20
"""Up to this many slots it takes more than it needs, so that a warp seldom waits for a lane's second probe."""
SCOUTS: Final = 2048
"""This many keys of a long batch go first, and settle its frequent keys."""
UNIQUE_ROOM: Final = 4 * THREADS
UNIQUE_KEYS_PER_REGION = 1450
"""A block deduplicates regions of this many keys on average, whose bins then have no more than that room."""
UNIQUE_CACHE_SHARE = 0.6
"""If its slots would take more of the L2 cache than this, `unique` first estimates how many keys are distinct."""
UNIQUE_MOST_REPEATS = 32
"""It then takes the bulk path if they still would, unless a key occurs more often than this on average."""
WAVES = 8
"""Blocks that loop come in enough waves to even out their speeds, and few enough to end at once if idle."""

CPU_GRAIN, CPU_BYTES_GRAIN = 16_384, 1 << 20
"""A CPU thread is worth starting for this many keys, or for a copy of this many bytes."""
CPU_CHUNK = 16_384
"""Keys are dealt to their owners in chunks of this length, whose offsets must fit in 16 bits."""
CPU_AHEAD = 16
"""A slot is prefetched this many keys before its use."""
CPU_MAX_SCANNERS = 16
"""Where every thread scans the whole batch for its own keys, more threads than this gain nothing."""
CPU_MAX_PARTS_IN_ORDER = 2
"""One thread that numbers keys in order is as fast as this many that must first deal them out."""
CPU_UNIQUE_GRAIN = 65_536
"""A thread of `unique` is worth starting for this many keys."""
CPU_FIRST_UNIQUE = 8
"""An empty indexer has room for this many keys, so its first write of no more need not count them."""
CPU_SAMPLE_STEP = 257
"""A first write for many threads looks at one key in so many, to see whether they repeat."""
CPU_TRIAL_SHARE, CPU_SHORTEST_TRIAL = 16, 1024
"""Fewer threads see that in their first keys, which are this share of the batch, if they are at least so many."""
CPU_BLOCK = 512
"""Keys are hashed this many at a time, and then looked up."""
CPU_FIRST_SLOTS, CPU_CACHED_SLOTS = 1 << 14, 1 << 17
"""A set of `unique` starts with at most the first number of slots, and needs no prefetching up to the second."""
