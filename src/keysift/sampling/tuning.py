"""The sampler's tuned numbers. Those of the GPU kernel were tuned on NVIDIA H200 and H100."""

from __future__ import annotations

from typing import Final

# Both devices use these two, and a change to either changes the token that a seed gives.
MAX_SORTED_K: Final = 1024
"""A row with a top-k up to this draws from its sorted candidates, and any other row by rejection."""
ATTEMPTS_PER_POOL: Final = 4
"""After so many rejections, the pool shrinks to the tokens that are better than all the rejected ones."""

THREADS: Final = 512
BLOCKS_PER_MULTIPROCESSOR: Final = 2
ROOMY_BLOCKS: Final = 1
"""A multiprocessor holds only so many blocks of a kernel whose registers would otherwise spill."""
MAX_CLUSTER: Final = 16
LARGEST_CLUSTER_VECTORS = 1 << 17
"""The largest cluster is slow to start, and pays only for a row of so many vectors."""
FILTER_WORK = 4
"""To write a filtered row counts as reading so many times as much."""
UNEVEN_ROWS_PER_MULTIPROCESSOR = 3
"""Up to so many rows whose times differ get two blocks each, so that the slowest do not finish alone."""
CHUNKS_PER_BATCH: Final = 8
"""A thread loads from so many chunks at once, and packs their maxima into 16 bytes of shared memory."""
MAX_BATCHES: Final = 8
MAX_CANDIDATES: Final = 3 * MAX_SORTED_K
MAX_ENUMERATED: Final = 160
"""More candidates than this are sorted in buckets."""
MAX_SURPLUS: Final = 128
"""A search for top-k stops as soon as it keeps at most so many other tokens, which the sort then drops."""
LIKELY_TAIL_TOKENS: Final = 8192
"""The search for top-p's threshold first supposes that it is as heavy as if so few tokens shared the dropped mass."""

COUNTED_LOADS: Final = 4
"""A thread loads so many vectors at once where their counts come with them."""
MARK_WORDS: Final = 512
"""A filter of so many words tells which tokens may have a bias or be a draft."""
BIAS_BUCKETS: Final = 512
SHARED_BIASES: Final = 256
"""So many of a row's biases lie in shared memory, and the others in the workspace."""

TINY_VOCABS = (8, 32)
"""An unfiltered row of up to so many tokens lies in one thread's registers. Each size has its kernel."""
MAX_SHORT_VOCAB = 8192
"""A row of up to so many tokens lies whole in shared memory."""
MAX_FILTERED_SHORT_VOCAB = 992
"""This limit applies to filtered rows, and only if there are more than a few."""
FEW_ROWS_PER_MULTIPROCESSOR = 2
MAX_SHORT_BIASES = 1024
MAX_SHORT_TOP_COUNT = 32
"""A short row is read once for each of its top logprobs."""
SHORT_THREADS: Final = 128
"""Rows that need at most a warp each share a block of so many threads."""
MAX_SHORT_THREADS: Final = 512
SHORT_LOADS: Final = 4
"""A thread has so many vectors of a short row in flight."""
SHORT_ITEMS = 31
"""A thread takes up to so many tokens of a short row. It must be odd, and below 64."""
UNFILTERED_SHORT_ITEMS = 47
"""An unfiltered draw gains from fewer threads, each with its fixed costs, while four are left to share its search."""
FILTERED_SHORT_ITEMS = 31
"""The quickselect has a bit of one word for each of a thread's tokens."""
SCALED_SHORT_ITEMS = 15
"""A row that is only scaled costs its loads and stores, which more lanes coalesce better."""
MIN_SHORT_ITEMS = 5
SHORT_THREADS_PER_MULTIPROCESSOR = 1024
"""Until the GPU has so many threads, rows are spread over more of them, down to `MIN_SHORT_ITEMS` for each."""

TILE_THREADS: Final = 256
TILE_LOADS: Final = 8
TILES_PER_MULTIPROCESSOR, MAX_TILES = 16, 1024
"""Rows that are only scaled are split until the GPU has the first number of tiles, or a row the second."""
TILED_VOCAB, TILED_SHARE = 1 << 17, 8
"""Probabilities take tiles from this length on, if there are so many multiprocessors for each row."""

CPU_GRAIN = 200_000
"""So many tokens are worth a thread."""
CPU_GROUPS = 256
"""The bound on top-k comes from the maxima of at least so many groups of tokens."""
CPU_SPAN = 64
"""So many tokens are compared at once."""
CPU_STRETCH = 512
"""So many tokens share one partial sum."""
