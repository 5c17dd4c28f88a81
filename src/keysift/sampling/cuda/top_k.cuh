// The shared memory of a cluster that ranks a row, and how it finds the row's best k tokens.
#pragma once
#include "sampling/cuda/bound.cuh"
#include "sampling/cuda/candidates.cuh"
#include "sampling/cuda/edited_row.cuh"
#include "sampling/cuda/thresholds.cuh"

namespace ks::sampling {

// A row's edits, if it has any, and then the chunk maxima follow this in shared memory.
struct alignas(16) SharedStorage {
  union {
    BoundScratch bound;
    Histogram histogram;
    SortKey candidates[MAX_CANDIDATES];
  };
  u32 cursors[BUCKETS];
  DsmemExchange exchange;
  BlockScratch scratch;
  u64 parameters[PARAMETERS];
  u32 counts[2];

  template <class Stage> __device__ EditStorage<Stage>& edits() {
    return *reinterpret_cast<EditStorage<Stage>*>(this + 1);
  }
  template <class Stage> __device__ uint4* spare() {
    return reinterpret_cast<uint4*>(this + 1) + Stage::EDITS * EDIT_STORAGE_BYTES / sizeof(uint4);
  }

  template <class Stage> __device__ __forceinline__ void clear() {
    bound.clear();
    static_assert(sizeof(cursors) == THREADS * sizeof(u64));
    reinterpret_cast<u64*>(cursors)[threadIdx.x] = 0;
    if (threadIdx.x < 2) counts[threadIdx.x] = 0;
    edits<Stage>().clear();
  }
};
static_assert(sizeof(SharedStorage) == SHARED_STORAGE_BYTES && sizeof(SortKey) == 8, "planner.py counts on these");

// Returns the index of the first token that has the row's largest value.
template <class Row>
__device__ __forceinline__ int first_of(Cluster& cluster, const ChunkMaxima<Row>& maxima, f32 top) {
  int first = maxima.row.length;
  maxima.visit(top, [&](const auto& values, int index) {
#pragma unroll
    for (f32 value : values.at) first = min(first, value == top ? index : first), ++index;
  });
  return cluster.minimum(first);
}

// For a k up to `MAX_SORTED_K`, it lists at least the best k tokens within `bound` in the first block, and returns
// their number. For a larger k, it makes the bound exact. The quick bound usually leaves few enough candidates.
template <class Row>
__device__ __forceinline__ int find_top_k(
    Cluster& cluster, const ChunkMaxima<Row>& maxima, int k, f32 top, SortKey& bound, SharedStorage& shared) {
  static_assert(MAX_SURPLUS <= THREADS, "the list has room for them");
  bool is_short = k <= MAX_SORTED_K;
  int room = min(3 * k + THREADS, MAX_CANDIDATES), listed = 0;
#pragma unroll 1
  for (int exact = 0; k; ++exact) {
    if (is_short) listed = gather_candidates(cluster, maxima, bound, room, shared.candidates, shared.counts[exact]);
    if (exact || (is_short && listed <= room)) break;
    ByCount measure = {is_short ? MAX_SURPLUS : 0u};
    bound = max(bound, key_of(value_of(bound), maxima.row.length - 1));
    bound = find_prefix<true>(
        cluster, maxima, measure, k, bound, 0, key_of(top, 0), shared.histogram, shared.scratch).threshold;
  }
  return listed;
}

}  // namespace ks::sampling
