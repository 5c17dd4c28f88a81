"""The numbers that decide only the speed of hashing. Those for the GPU were tuned on an NVIDIA H200."""

from typing import Final

THREADS: Final = 512
"""A block of a cooperative kernel, or of `radix_partition`, has this many threads."""
MAX_BLOCKS: Final = 2 * THREADS
PLAIN_THREADS: Final = 256
"""A block has this many threads where they work alone or by warps."""
REHASH_THREADS: Final = 256
SCOUTS: Final = 2048
"""This many keys of a long batch go first, and settle its frequent keys."""
PARTIAL_SUM_BITS: Final = 10
"""A block keeps two to this power of partial sums in shared memory."""
SKETCH_THREADS: Final = 1024
SKETCH_KEYS_PER_THREAD = 8
BUILDERS: Final = 256
"""This many threads build one region."""
FOLD_AHEAD: Final = 16
"""A thread of `fold` has this many loads in flight. The next two numbers say the same of other kernels."""
SKETCH_AHEAD: Final = 4
BUILD_AHEAD: Final = 3

BULK_KEYS_PER_SM = 2500
"""This many keys for each multiprocessor pay for the extra launches of the bulk path."""
MAX_BINS = 4 * THREADS
"""One pass of `radix_partition` sorts into at most this many bins."""
PARTITION_ITEMS, PARTITION_SHARED = 8, 96 << 10
"""Its threads hold this many records each, or half as many on a GPU with less shared memory for a block than this."""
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
