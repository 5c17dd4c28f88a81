// A fixed queue that is over its capacity drops the tails of its runs, which it merges by rank.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"
#include "queueing/cuda/search.cuh"

namespace ks::queueing {

// Drops those held entries that are among the `excess` worst, if a sorted run of newer ones is counted too. Their
// distances from the end of the merged tails are distinct and gapless, and give each its own place on the free stack.
// `dropped` is zero after the first barrier.
template <class SortKey>
__device__ __forceinline__ void drop_worst(const Queue<SortKey>& queue, Contents& contents, Windows& tails,
                                           u32* dropped, u32 excess, Span<SortKey> newer) {
  if (thread_in_grid() < MAX_LEVELS) dropped[threadIdx.x] = 0;
  tails.set(queue, contents, excess, false);
  grid_sync(&queue.header->barrier);

  const u32 end = tails.total(), warps = blockDim.x / WARP;
  u32 task = warp_index() * gridDim.x + blockIdx.x;
  for (int level = 0; level < queue.levels; task -= ceil_div<u32>(tails.length[level++], WARP)) {
    u32 count = 0;
    for (; task * WARP < tails.length[level]; task += gridDim.x * warps) {
      const auto entry = tails.entry(queue, level, task * WARP, end);
      const u32 from_end = end - 1 - entry.merged_index;
      const u32 worse = newer.length == 0 ? 0 : newer.length - count_before(entry.sort_key, ~0u, [&](int i) {
        return SortedList<SortKey>{newer.sort_keys, i ? 0 : newer.length, false};
      });
      const bool drops = entry.merged_index < end && from_end + worse < excess;
      if (drops) queue.free[contents.free_slots() + from_end] = entry.slot;
      count += __popc(__ballot_sync(ALL_LANES, drops));
    }
    if (count && lane_index() == 0) atomicAdd(&dropped[level], count);
  }
  grid_sync(&queue.header->barrier);

  if (threadIdx.x < WARP) {
    const u32 count = threadIdx.x < MAX_LEVELS ? dropped[threadIdx.x] : 0, total = warp_reduce(count, Plus());
    if (threadIdx.x < MAX_LEVELS) contents.runs[threadIdx.x].end -= count;
    if (threadIdx.x == 0) contents.size -= total, contents.overflowed = 1;
  }
  __syncthreads();
}

}  // namespace ks::queueing
