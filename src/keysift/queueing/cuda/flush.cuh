// LSM tree compaction: a flush merges one level's run into the level before it, by Merge Path.
#pragma once
#include "cuda/include/block_sort.cuh"
#include "cuda/include/sync.cuh"
#include "queueing/cuda/state.cuh"

namespace ks::queueing {

template <class SortKey> struct alignas(2 * sizeof(SortKey)) Pair {
  SortKey sort_key;
  u32 slot;
};

struct BySortKey {
  template <class P> __device__ bool operator()(P a, P b) const { return a.sort_key < b.sort_key; }
};

template <class SortKey, int THREADS> struct MergeShared {
  static constexpr int ITEMS = sizeof(SortKey) == 4 ? 7 : THREADS > 512 ? 3 : 5;
  Pair<SortKey> pairs[THREADS * ITEMS + 1];
  u32 splits[THREADS / WARP];
};

// Returns how many of the first `diagonal` entries of a merge are the older run's. The whole warp calls.
template <class SortKey>
__device__ __forceinline__ u32 merge_split(Span<SortKey> older, Span<SortKey> newer, i64 diagonal) {
  return group_merge_path<WARP, 1>(older.sort_keys, older.length, newer.sort_keys, newer.length, diagonal,
                                   [](SortKey x, SortKey y) { return x < y; });
}

// It is a merge whose start fills `target`.
template <class SortKey> struct Merge {
  Span<SortKey> older, newer, target;

  // Each block from `first_block` on writes its own stretch of the target, which no one reads before the next grid
  // barrier. Every block calls, and ends with a barrier.
  template <int THREADS>
  __device__ __forceinline__ void run(MergeShared<SortKey, THREADS>& shared, u32 first_block) const {
    constexpr int TILE = THREADS * MergeShared<SortKey, THREADS>::ITEMS, TILES = THREADS / WARP - 1;
    const i64 share = ceil_div<u32>(ceil_div<u32>(target.length, WARP), gridDim.x - first_block) * WARP;
    const i64 begin = blockIdx.x < first_block ? target.length : (blockIdx.x - first_block) * share;
    const i64 end = min(begin + share, i64(target.length));
    for (i64 first = begin; first < end; first += TILES * TILE) {
      // Each warp finds where one tile begins in the older run.
      if (const i64 diagonal = first + warp_index() * TILE; diagonal < end + TILE) {
        shared.splits[warp_index()] = merge_split(older, newer, min(diagonal, end));
      }
      __syncthreads();
      for (int tile = 0; tile < TILES && first + tile * TILE < end; ++tile) {
        const u32 diagonal = first + tile * TILE, from_older = shared.splits[tile];
        run_tile(shared, diagonal, min(end - diagonal, i64(TILE)), from_older, shared.splits[tile + 1] - from_older);
      }
      __syncthreads();
    }
    __syncthreads();
  }

  // Makes `count` entries from `diagonal` on, of which `middle` are the older run's.
  template <int THREADS>
  __device__ __forceinline__ void run_tile(MergeShared<SortKey, THREADS>& shared, u32 diagonal, int count,
                                           u32 from_older, int middle) const {
    constexpr int ITEMS = MergeShared<SortKey, THREADS>::ITEMS;
    // Both runs, and the target, are seen from this thread's first position in the tile.
    const int own = threadIdx.x, left = count - own, left_older = middle - own;
    const Span<SortKey> a = older.from(from_older + own), b = newer.from(i64(diagonal - from_older) - left_older);
    Pair<SortKey> loaded[ITEMS] = {};
#pragma unroll
    for (int k = 0, i = 0; k < ITEMS; ++k, i += THREADS) {
      const Span<SortKey> source = i < left_older ? a : b;
      if (i < left) loaded[k] = {source.sort_keys[i], source.slots[i]};
    }
    if (middle && middle < count) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) shared.pairs[own + k * THREADS] = loaded[k];
      block_merge<ITEMS>(shared.pairs, middle, count, BySortKey());
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) loaded[k] = shared.pairs[own + k * THREADS];
    }
    const Span<SortKey> out = target.from(diagonal + own);
#pragma unroll
    for (int k = 0, i = 0; k < ITEMS; ++k, i += THREADS) {
      if (i < left) out.sort_keys[i] = loaded[k].sort_key, out.slots[i] = loaded[k].slot;
    }
  }
};

// Returns the level that must take the next one's run first, if level `emptied` is to be emptied: the last with room.
template <class SortKey>
__device__ __forceinline__ int first_to_fill(const Queue<SortKey>& queue, const Contents& contents, int emptied) {
  int level = emptied - 1;
  while (level && contents.runs[level].length() + contents.runs[level + 1].length() > queue.room(level)) --level;
  return level;
}

// Empties the last level, and before that the levels that lack room for what comes to them. The last flush leaves out
// the blocks before `first_block`, and is complete at the next grid barrier.
template <class SortKey, int THREADS>
__device__ __forceinline__ void empty_last_level(const Queue<SortKey>& queue, Contents& contents,
                                                 MergeShared<SortKey, THREADS>& shared, u32 first_block) {
  const int last = queue.levels - 2;
  if (contents.runs[last + 1].length() == 0) return;
  for (int level = first_to_fill(queue, contents, last + 1); level <= last; ++level) {
    const Run older = contents.runs[level], newer = contents.runs[level + 1], merged = older.with(newer.length());
    Merge<SortKey>{queue.span(level, older), queue.span(level + 1, newer), queue.span(level, merged)}.run(
        shared, level == last ? first_block : 0);
    if (threadIdx.x == 0) contents.runs[level] = merged, contents.runs[level + 1].begin = newer.end;
    if (level < last) grid_sync(&queue.header->barrier);
  }
  __syncthreads();
}

}  // namespace ks::queueing
