"""The sampler's tuned numbers. Those of the GPU kernel were tuned on an NVIDIA H200."""

from __future__ import annotations

from typing import Final

# Both devices use these two, and a change to either changes the token that a seed gives.
MAX_SORTED_K: Final = 1024
"""A row with a top-k up to this draws from its sorted candidates, and any other row by rejection."""
ATTEMPTS_PER_POOL: Final = 4
"""After so many rejections, the pool shrinks to the tokens that are better than all the rejected ones."""

THREADS: Final = 512
BLOCKS_PER_MULTIPROCESSOR: Final = 2
MAX_CLUSTER: Final = 8
CHUNKS_PER_BATCH: Final = 8
"""A thread loads from so many chunks at once, and packs their maxima into 16 bytes of shared memory."""
MAX_BATCHES: Final = 8
MAX_CANDIDATES: Final = 3 * MAX_SORTED_K
MAX_ENUMERATED: Final = 160
"""More candidates than this are sorted in buckets."""

CPU_GRAIN = 200_000
"""So many tokens are worth a thread."""
CPU_GROUPS = 256
"""The bound on top-k comes from the maxima of at least so many groups of tokens."""
CPU_SPAN = 64
"""So many tokens are compared at once."""
CPU_STRETCH = 512
"""So many tokens share one partial sum."""
