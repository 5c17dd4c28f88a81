"""The tuned numbers of top-k. Those for the GPU were tuned on an NVIDIA H200; kernels see the `Final` ones."""

from typing import Final

SHORT_KERNEL_THREADS: Final = 128
WARP_KERNEL_THREADS: Final = 128
GRID_THREADS: Final = 1024
SMALL_BLOCK_THREADS = 256  # `long_rows` uses these when it has more rows than the GPU has multiprocessors.

SHORT_ROW: Final = 32  # One thread takes a row of up to this many scores,
SHORT_WIDTH: Final = 64  # unless it has more results than this to pad.
REGISTER_ROW: Final = 512  # Past this length, a top-k in registers costs a warp more than chunk maxima do.
THREAD_REGISTER_K, WARP_REGISTER_K = 16, 8  # These are the largest k kept in registers.
WARP_RESULTS: Final = 128  # A warp sorts at most this many winners.
NARROW_SORT_ITEMS: Final = 5  # A block sorts this many items of 8 bytes for each thread,
WIDE_SORT_ITEMS: Final = 2  # or this many of 16 bytes.

MIN_CHUNK_SHIFT: Final = 3
MAX_CHUNK_SHIFT: Final = 10
CHUNKED_SCORES_PER_WINNER: Final = 16  # From this ratio on, chunk maxima rule out at least half of a row.
WARP_UNCHUNKED_ROW: Final = 256  # A warp selects from a row of up to this length without chunk maxima.
PIECE: Final = 4096  # Longer rows are read in pieces of this length, a warp to each.
PIECE_CHUNKS: Final = PIECE >> MIN_CHUNK_SHIFT
PIECE_BEST_CHUNKS: Final = PIECE // CHUNKED_SCORES_PER_WINNER * 5 // 4
WARP_CHUNKS: Final = PIECE_CHUNKS + 4  # The extra room serves rows that are not aligned.
LONGEST_WARP_ROW = 4 * PIECE
SHARES_PER_MULTIPROCESSOR = 64  # A warp takes a row longer than a piece only if it is at most one share of the job.
FILLING_ROWS_PER_MULTIPROCESSOR = 16  # A warp to each row fills the GPU from here on.
GRID_OVERHEAD: Final = 16384  # A block gets through this many keys in the time that a grid takes for a small row.

FEW_TASKS, FEW_EDGES, FEW_EDGES_PER_ROW = 32768, 65536, 512  # Up to here, balancing the work is not worth its launches.
ROW_SEARCHES: Final = 4  # Each thread of `find_rows` runs this many binary searches at once.

CPU_GRAIN = 100_000  # A part of a parallel call has about this many scores or more.
CPU_GROUPING_PARTS = 8  # Each part reads all the group ids, so more parts gain little.
CPU_SHORT_ROW = 256
CPU_WINDOW = 1024
CPU_SHORTEST_CHUNK = 32
