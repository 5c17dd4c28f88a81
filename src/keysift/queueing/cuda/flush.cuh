// LSM tree compaction: a flush merges one level's run into the level before it, by Merge Path.
#pragma once
#include "cuda/include/block_sort.cuh"
#include "cuda/include/sync.cuh"
#include "queueing/cuda/search.cuh"

namespace ks::queueing {

constexpr int PUSH_WARPS = PUSH_THREADS / WARP;

template <class SortKey> struct alignas(2 * sizeof(SortKey)) Pair {
  SortKey sort_key;
  u32 slot;
};

struct BySortKey {
  template <class P> __device__ bool operator()(P a, P b) const { return a.sort_key < b.sort_key; }
};

template <class SortKey> struct FlushShared {
  static constexpr int ITEMS = sizeof(SortKey) == 4 ? 7 : 3;
  Pair<SortKey> pairs[PUSH_THREADS * ITEMS + 1];
  u32 splits[PUSH_WARPS];
};

// Merges the runs of `level` and `level + 1` into the idle half of `level`. Each block from `first_block` on writes
// its own stretch of that half, which no one reads before the next grid barrier. Every block calls.
template <class SortKey>
__device__ __forceinline__ void flush(const Queue<SortKey>& queue, Contents& contents, FlushShared<SortKey>& shared,
                                      int level, u32 first_block) {
  constexpr int ITEMS = FlushShared<SortKey>::ITEMS;
  const Run older = contents.runs[level], newer = contents.runs[level + 1];
  if (newer.length() == 0) return;
  const Run merged{older.half ^ 1, 0, older.length() + newer.length()};
  const i64 a = queue.position(level, older), b = queue.position(level + 1, newer);
  const i64 out = queue.position(level, merged);

  const i64 share = ceil_div<u32>(ceil_div<u32>(merged.end, WARP), gridDim.x - first_block) * WARP;
  const i64 begin = blockIdx.x < first_block ? merged.end : (blockIdx.x - first_block) * share;
  const i64 end = min(begin + share, i64(merged.end));
  constexpr int TILE = PUSH_THREADS * ITEMS;
  for (i64 first = begin; first < end; first += (PUSH_WARPS - 1) * TILE) {
    // Each warp finds where one tile begins in the older run.
    if (const i64 diagonal = first + warp_index() * TILE; diagonal < end + TILE) {
      shared.splits[warp_index()] =
          group_merge_path<WARP, 1>(queue.sort_keys + a, older.length(), queue.sort_keys + b, newer.length(),
                                    min(diagonal, end), [](SortKey x, SortKey y) { return x < y; });
    }
    __syncthreads();
    for (int tile = 0; tile < PUSH_WARPS - 1 && first + tile * TILE < end; ++tile) {
      const i64 diagonal = first + tile * TILE, from_a = shared.splits[tile];
      const int count = min(end - diagonal, i64(TILE)), middle = shared.splits[tile + 1] - from_a;
      Pair<SortKey> loaded[ITEMS];
#pragma unroll
      for (int k = 0, i = threadIdx.x; k < ITEMS; ++k, i += PUSH_THREADS) {
        const i64 source = (i < middle ? a + from_a : b + diagonal - from_a - middle) + i;
        if (i < count) loaded[k] = {queue.sort_keys[source], queue.slots[source]};
      }
#pragma unroll
      for (int k = 0, i = threadIdx.x; k < ITEMS; ++k, i += PUSH_THREADS) {
        if (i < count) shared.pairs[i] = loaded[k];
      }
      block_merge<ITEMS>(shared.pairs, middle, count, BySortKey());
      for (int i = threadIdx.x; i < count; i += PUSH_THREADS) {
        const Pair<SortKey> pair = shared.pairs[i];
        queue.sort_keys[out + diagonal + i] = pair.sort_key;
        queue.slots[out + diagonal + i] = pair.slot;
      }
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    contents.runs[level] = merged;
    contents.runs[level + 1].begin = newer.end;
  }
  __syncthreads();
}

// Empties the last level, and before that the levels that lack room for what comes to them. The last flush leaves out
// the blocks before `first_block`, and is complete at the next grid barrier.
template <class SortKey>
__device__ __forceinline__ void empty_last_level(const Queue<SortKey>& queue, Contents& contents,
                                                 FlushShared<SortKey>& shared, u32 first_block) {
  const Run* runs = contents.runs;
  const int last = queue.levels - 2;
  int level = last;
  while (level && runs[level].length() + runs[level + 1].length() > queue.room(level)) --level;
  for (; level <= last; ++level) {
    flush(queue, contents, shared, level, level == last ? first_block : 0);
    if (level < last) grid_sync(&queue.header->barrier);
  }
}

}  // namespace ks::queueing
