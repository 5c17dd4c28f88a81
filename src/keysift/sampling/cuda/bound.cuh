// A lower bound on top-k from group maxima. The largest values of k disjoint groups are k different tokens, so the
// k-th of them keeps at least k tokens; with many more groups than k, it keeps few more.
#pragma once
#include "cuda/include/enumeration_sort.cuh"
#include "cuda/include/radix_select_bound.cuh"
#include "sampling/cuda/chunk_maxima.cuh"

namespace ks::sampling {

constexpr int COARSE_GROUPS = THREADS / 4;

struct BoundScratch {
  RadixBoundScratch radix;
  alignas(16) u32 coarse_maxima[COARSE_GROUPS];

  __device__ void clear() {
    static_assert(sizeof(radix.histograms) == THREADS * sizeof(u64));
    reinterpret_cast<u64*>(radix.histograms)[threadIdx.x] = 0;
    if (threadIdx.x < COARSE_GROUPS) coarse_maxima[threadIdx.x] = 0;
  }

  // A barrier must pass between `clear` and this, and another between this and `find_bounds`.
  __device__ void offer(f32 value) { atomicMax(coarse_maxima + threadIdx.x % COARSE_GROUPS, ordered_number(value)); }
};

struct Bounds {
  f32 top;        // The row's largest value.
  SortKey top_k;  // It keeps at least the best k tokens, and means nothing for a k of 0.
};

// Each block bounds its share of k, and the least of their bounds holds for the row.
template <class Row>
__device__ __forceinline__ Bounds find_bounds(
    Cluster& cluster, f32 own_max, const GroupMaxima& groups, int k, BoundScratch& scratch) {
  int wanted = cluster.per_block(k);
  u32 most = ordered_number(own_max), least = 0;
  if (k && wanted <= COARSE_GROUPS / 2) {
    least = enumeration_select<THREADS>(wanted, scratch.coarse_maxima);
  } else if (k && wanted <= GROUPS * THREADS) {
    auto key = [](f32 value) { return ordered_number(value); };
    least = radix_select_bound(wanted, groups, key, 4 - Row::ZERO_BITS / 8, scratch.radix);
  }
  const u64* words = cluster.all_gather(u64(warp_reduce(most, Max())) << 32 | warp_reduce(least, Min()));
  static_assert(WARPS % 4 == 0, "a lane reads four words at a time");
#pragma unroll 1
  for (int at = lane_index(); at < cluster.warps() / 4; at += WARP) {
    auto four = reinterpret_cast<const Pack<u64, 4>*>(words)[at];
#pragma unroll
    for (u64 word : four.at) most = max(most, u32(word >> 32)), least = min(least, u32(word));
  }
  return {number_of(warp_reduce(most, Max())), u64(warp_reduce(least, Min())) << INDEX_BITS};
}

}  // namespace ks::sampling
