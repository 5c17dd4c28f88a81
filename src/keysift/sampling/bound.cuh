// A quick bound on top-k. The largest values of k disjoint groups are k different tokens, so the k-th of them keeps
// at least k tokens; with many more groups than k, it keeps few more.
#pragma once
#include "sampling/row.cuh"

constexpr int COARSE_GROUPS = THREADS / 4;

// All but `path` and `remaining` must start as zeros.
struct alignas(16) BoundScratch {
  u32 histograms[4][256];  // One for each byte of a key.
  u32 coarse_tops[COARSE_GROUPS];
  u32 path, remaining;
};

// For a small `wanted`: four threads count the groups above each one. The least of all threads' results is the key.
__device__ __forceinline__ u32 key_by_counting(int wanted, const BoundScratch& scratch) {
  u32 own = scratch.coarse_tops[threadIdx.x / 4];
  int above = 0;
#pragma unroll
  for (int i = 0; i < COARSE_GROUPS / 16; ++i) {
    auto others = reinterpret_cast<const Pack<u32, 4>*>(scratch.coarse_tops)[4 * i + threadIdx.x % 4];
#pragma unroll
    for (u32 other : others.at) above -= int((u64(own) - other) >> 32);
  }
  above += __shfl_xor_sync(ALL_LANES, above, 1);
  above += __shfl_xor_sync(ALL_LANES, above, 2);
  return above < wanted ? own : ~0u;
}

// A radix select on the complements of the keys, a byte at a time, which stops once a bin is sparse enough.
__device__ __forceinline__ u32 key_by_radix(int wanted, const GroupTops& groups, BoundScratch& scratch, int levels) {
  u32 slack = wanted / 4, remaining = wanted, path = 0;
#pragma unroll 1
  for (int level = 0;; ++level) {
    int shift = 24 - 8 * level;
    u32* histogram = scratch.histograms[level];
#pragma unroll
    for (f32 top : groups.at) {
      u32 byte = (~key_of(top) >> shift) - (path << 8);
      if (byte < 256) atomicAdd(histogram + byte, 1u);
    }
    __syncthreads();
    if (warp_index() == 0) {
      auto mine = reinterpret_cast<const Pack<u32, 8>*>(histogram)[lane_index()];
#pragma unroll
      for (int i = 1; i < 8; ++i) mine.at[i] += mine.at[i - 1];
      u32 before = warp_inclusive_sum(mine.at[7]) - mine.at[7];
      if (before < remaining && remaining <= before + mine.at[7]) {
        u32 bin = 0, passed = 0;
#pragma unroll
        for (int i = 0; i < 7; ++i) {
          if (mine.at[i] < remaining - before) bin = i + 1, passed = mine.at[i];
        }
        scratch.path = path << 8 | (lane_index() * 8 + bin);
        scratch.remaining = remaining - before - passed;
      }
    }
    __syncthreads();
    path = scratch.path;
    remaining = scratch.remaining;
    if (level + 1 == levels || (level > 0 && histogram[path & 255] <= remaining + slack)) return ~path << shift;
  }
}

struct Bounds {
  f32 top;     // The row's largest value.
  Rank top_k;  // Keeps the best k tokens; meaningless for a k of 0.
};

// Each block vouches for its share of k. A barrier must pass between `offer_groups` and `find_bounds`.
__device__ __forceinline__ void offer_groups(f32 own_top, BoundScratch& scratch) {
  atomicMax(scratch.coarse_tops + threadIdx.x % COARSE_GROUPS, key_of(own_top));
}

template <class T>
__device__ __forceinline__ Bounds find_bounds(
    Team& team, f32 own_top, const GroupTops& groups, int k, BoundScratch& scratch) {
  int wanted = team.divide(k);
  u32 most = key_of(own_top), least = 0;
  if (k && wanted <= COARSE_GROUPS / 2) least = key_by_counting(wanted, scratch);
  else if (k && wanted <= GROUPS * THREADS) least = key_by_radix(wanted, groups, scratch, is_same<T, bf16> ? 2 : 4);
  const u64* words = team.exchange(u64(warp_reduce(most, Max())) << 32 | warp_reduce(least, Min()));
  // The largest team has four words for each lane.
  auto four = reinterpret_cast<const Pack<u64, 4>*>(words)[lane_index() & (team.warps() / 4 - 1)];
#pragma unroll
  for (u64 word : four.at) {
    most = max(most, u32(word >> 32));
    least = min(least, u32(word));
  }
  return {value_of_key(warp_reduce(most, Max())), u64(warp_reduce(least, Min())) << INDEX_BITS};
}
