// Inverse transform sampling for rows with a small top-k. Their few candidates are gathered, sorted and filtered in
// the shared memory of one block.
#pragma once
#include "cuda/include/enumeration_sort.cuh"
#include "sampling/cuda/chunk_maxima.cuh"

namespace ks::sampling {

constexpr int BUCKETS = 2 * THREADS;

// Lists the tokens of a prefix in the first block, in any order, and returns their number. If that is over `room`,
// the list is useless. `count` must start as zero.
template <class Row>
__device__ __forceinline__ int gather_candidates(
    Cluster& cluster, const ChunkMaxima<Row>& maxima, SortKey threshold, int room, SortKey* list, u32& count) {
  f32 least = value_of(threshold);
  maxima.visit(least, [&](const auto& values, int first) {
    u32 reached = 0;
#pragma unroll
    for (int j = 0; j < width_of(values); ++j) {
      if (values.at[j] >= least) reached |= 1u << j;
    }
    while (reached) {
      int next = 31 - __clz(reached);
      reached ^= 1u << next;
      SortKey key = key_of(element(values, next), first + next);
      if (key < threshold) continue;
      if (u32 at = atomicAdd(&count, 1u); at < room) list[at] = key;
      else least = infinity();  // The list is useless already.
    }
  });
  __syncthreads();
  int own = count;
  const u64* counts = cluster.all_gather(own);
  int of_lane = lane_index() < cluster.size ? int(counts[lane_index() * WARPS]) : 0;
  int total = warp_reduce(of_lane, Plus());
  if (total > room) return total;
  cluster.gather(list, warp_reduce(lane_index() < cluster.block_rank ? of_lane : 0, Plus()), own, total);
  return total;
}

// Sorts at least the best k candidates, and returns where they are: in `list` or in `spare`. The buckets span the
// values down to `least`, and their cursors must start as zeros.
template <class Scale>
__device__ __forceinline__ const SortKey* sort_candidates(
    SortKey* list, int count, int k, const Scale& scale, f32 least, SortKey* spare, u32* cursors,
    BlockScratch& scratch) {
  if (count <= MAX_ENUMERATED) {
    block_enumeration_sort<THREADS>(list, count, spare);
    return spare;
  }
  f32 buckets_per_distance = (BUCKETS - 1) / scale.distance(least);
  auto bucket_of = [&](SortKey key) {
    return int(fminf(fmaxf(scale.distance(value_of(key)) * buckets_per_distance, 0.0f), BUCKETS - 1));
  };
  block_bucket_sort<THREADS>(list, count, k, bucket_of, spare, cursors, reinterpret_cast<u32*>(scratch.scan));
  return list;
}

// Holds the sorted top-k of a row, two tokens to a thread, with the mass that precedes each. If they fit in the first
// warp, the other warps stay out.
struct Candidates {
  static_assert(MAX_SORTED_K <= 2 * THREADS);
  bool is_one_warp;
  SortKey keys[3];  // The third is the next thread's first. Past the end they are zero.
  u64 before[3];
  u64 total;

  __device__ static bool takes_part(int count) { return count > 2 * WARP || warp_index() == 0; }

  template <class Scale>
  __device__ Candidates(const SortKey* sorted, int count, const Scale& scale, BlockScratch& scratch)
      : is_one_warp(count <= 2 * WARP) {
#pragma unroll
    for (int i = 0; i < 3; ++i) keys[i] = 2 * threadIdx.x + i < count ? sorted[2 * threadIdx.x + i] : 0;
    u64 first = keys[0] ? weight_of(scale, value_of(keys[0])) : 0;
    u64 second = keys[1] ? weight_of(scale, value_of(keys[1])) : 0;
    before[2] = warp_inclusive_sum(first + second);
    total = __shfl_sync(ALL_LANES, before[2], WARP - 1);
    if (!is_one_warp) {
      if (lane_index() == 0) scratch.scan[warp_index()] = total;
      __syncthreads();
      u64 of_lane = lane_index() < WARPS ? scratch.scan[lane_index()] : 0;
      before[2] += warp_sum_u64(lane_index() < warp_index() ? of_lane : 0);
      total = warp_sum_u64(of_lane);
    }
    before[1] = before[2] - second;
    before[0] = before[1] - first;
  }

  // Applies top-p's mass and min-p's threshold. They keep a prefix that is never empty, so exactly one token ends it.
  __device__ Kept filter(u64 needed, SortKey least, BlockScratch& scratch) const {
    auto is_kept = [&](int i) { return keys[i] >= least && before[i] < needed; };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!is_kept(i) || is_kept(i + 1)) continue;
      scratch.words[0] = keys[i];
      scratch.words[1] = before[i + 1];
    }
    if (is_one_warp) __syncwarp();
    else __syncthreads();
    return {scratch.words[0], scratch.words[1]};
  }

  // Returns the token that covers a point of the cumulative mass in the one thread that has it, and zero in the others.
  __device__ SortKey token_at(u64 point) const {
    if (point < before[0] || point >= before[2]) return 0;
    return point < before[1] ? keys[0] : keys[1];
  }
};

}  // namespace ks::sampling
