"""The tuned numbers of top-k. Those for the GPU were tuned on NVIDIA H200 and H100; kernels see the `Final` ones."""

import math
from typing import Final, NamedTuple

SHORT_KERNEL_THREADS: Final = 128
WARP_KERNEL_THREADS: Final = 128
GRID_THREADS: Final = 1024
SMALL_BLOCK_THREADS = 256  # `long_rows` uses these when it has more rows than the GPU has multiprocessors.

SHORT_ROW: Final = 32  # One thread takes a row of up to this many scores,
SHORT_WIDTH: Final = 64  # unless it has more results than this to pad.
REGISTER_ROW: Final = 512  # Past this length, a top-k in registers costs a warp more than chunk maxima do,
REGISTER_ROW_FOR_ONE: Final = 4096  # unless k is 1.
THREAD_REGISTER_K, WARP_REGISTER_K = 16, 8  # These are the largest k kept in registers.
WARP_RESULTS: Final = 128  # A warp sorts at most this many winners.
NARROW_SORT_ITEMS: Final = 5  # A block sorts this many items of 8 bytes for each thread,
WIDE_SORT_ITEMS: Final = 2  # or this many of 16 bytes.

MIN_CHUNK_SHIFT: Final = 3
MAX_CHUNK_SHIFT: Final = 10
CHUNKED_SCORES_PER_WINNER: Final = 16  # From this ratio on, chunk maxima rule out at least half of a row.
WARP_UNCHUNKED_ROW: Final = 256  # A warp selects from a row of up to this length without chunk maxima.
PIECE: Final = 4096  # Longer rows are read in pieces of this length, a warp to each.
BLOCK_UNCHUNKED_ROW = 2 * PIECE  # For a few rows of up to this length, the pieces are not worth their launch.
PIECE_CHUNKS: Final = PIECE >> MIN_CHUNK_SHIFT
PIECE_BEST_CHUNKS: Final = PIECE // CHUNKED_SCORES_PER_WINNER * 5 // 4
WARP_CHUNKS: Final = PIECE_CHUNKS + 4  # The extra room serves rows that are not aligned.
LONGEST_WARP_ROW = 4 * PIECE
SHARES_PER_MULTIPROCESSOR = 64  # A warp takes a row longer than a piece only if it is at most one share of the job.
FILLING_ROWS_PER_MULTIPROCESSOR = 16  # A warp to each row fills the GPU from here on.
GRID_OVERHEAD: Final = 16384  # A block gets through this many keys in the time that a grid takes for a small row.

CHUNKED_SCORES_OF_WANTED_ROWS = 2**22  # However few `rows` are wanted, there is room for the maxima of this many.

NETWORK_ITEMS: Final = 16  # A lane of `network_rows` sorts this many keys at a time.
NETWORK_K = 128
NETWORK_SHORTEST_ROW = 20
NETWORK_ROW_BYTES = 2048  # Warps are faster for longer rows,
NETWORK_SMALL_K = 48  # though past this k the limit grows with it.
NETWORK_SHARED_ROW_BYTES = 256  # From here on a row has at least two lanes, which spares the L1 cache.
NETWORK_LANE_SCORES = 128  # A row gets a lane for each this many scores,
NETWORK_THREADS_PER_MULTIPROCESSOR = 1024  # or more lanes, if that is needed to reach this many threads.
NETWORK_ROWS_PER_MULTIPROCESSOR = 16

STREAM_THREAD_BYTES: Final = 64
STREAM_SAMPLES: Final = 8  # Each thread of `stream_rows` adds this many scores to the sample.
STREAM_ROOM = 1.875  # A block holds at least this many candidates for each winner,
STREAM_THREAD_ROOM = 8  # and this many for each thread.
STREAM_STATIC_THREAD_BYTES = 24  # Its histogram and its scans need no more shared memory than this for each thread.
STREAM_BUCKET: Final = 160  # With more candidates than this in a bucket, the merge sort is faster,
STREAM_WIDE_BUCKET: Final = 64  # and with more than this, if they have 16 bytes.
STREAM_SMALL_K_ROW, STREAM_SMALL_K_ROWS_PER_MULTIPROCESSOR = 16384, 3  # A k that a warp can sort needs both.
STREAM_ROWS_PER_MULTIPROCESSOR = 0.75  # With fewer rows, a block takes a whole one only
STREAM_LONE_ROW_BYTES = 640 * 1024  # if it has at most this many bytes.


class StreamShape(NamedTuple):
    """A block of `stream_rows`, and the most that it suits. The first that suits a job is taken."""

    threads: int
    k: int
    wide_k: int  # This is the limit where a candidate takes 16 bytes.
    rows_each: float = math.inf  # These count the rows for each multiprocessor.
    row_bytes: float = math.inf
    stages: int = 2


STREAM_SHAPES = [
    StreamShape(128, 256, 128, row_bytes=4096),
    StreamShape(1024, 4096, 4096, rows_each=1),
    StreamShape(512, 4096, 4096, rows_each=2),
    StreamShape(128, 1100, 550, row_bytes=2**15),
    StreamShape(256, 2304, 1152, row_bytes=2**21),
    StreamShape(512, 5632, 5632),
]

RADIX_SORTED_K = {1: 6000, 2: 2**14, 4: 2**18, 8: 2**23}  # By the scores' bytes, it beats the merge sort from here on.
SORTED_WHOLE_RATIO = 3  # A row with at most this many scores for each winner is sorted whole.

FLOYD_THREADS: Final = 64
FLOYD_REGISTER_K = 64  # A thread makes at most this many uniform draws in registers.
CDF_THREADS: Final = 256
CDF_WARP_CHUNKS: Final = 64  # A warp sums at most this many chunks of weights,
CDF_BLOCK_CHUNKS: Final = 2048  # and a block this many.
CDF_LANE_ROW: Final = 32
CDF_PIECE: Final = 512  # A warp sums a row of up to this length, or a piece of a longer one.
CDF_BLOCKS_PER_MULTIPROCESSOR = 16  # Until the GPU has this many, a warp takes fewer rows, and blocks share draws.

FEW_TASKS, FEW_EDGES, FEW_EDGES_PER_ROW = 32768, 65536, 512  # Up to here, balancing the work is not worth its launches.
FEW_TASKS_PER_WINNER = 2048  # Past this, short equal rows take a thread each if their winners fit in registers.
ROW_SEARCHES: Final = 4  # Each thread of `find_rows` runs this many binary searches at once.

CPU_GRAIN = 100_000  # A part of a parallel call has about this many scores or more.
CPU_GROUPING_PARTS = 8  # Each part reads all the group ids, so more parts gain little.
CPU_SCORES_PER_WINNER = 32  # To select a winner again takes about as long as to read this many scores.
CPU_SHORT_ROW = 256
CPU_WINDOW = 1024
CPU_SHORTEST_CHUNK = 32
CPU_CHUNKED_SHARE = 4  # Chunk maxima pay if they leave at most one in this many scores to read again.
CPU_SAMPLED_ROW = 97
CPU_ENUMERATED = 96  # Up to this many keys, an enumeration sort is the fastest.
CPU_INSERTED = 14  # Insertion keeps up to this many winners of 8-byte scores, which gain little from vectors.
CPU_DRAW_GRAIN = 30_000
CPU_FLOYD_ROWS = 64  # This many rows take their steps side by side.
