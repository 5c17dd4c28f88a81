// Stable sorts in registers: an insertion sort by one thread, and an enumeration sort by a warp.
#pragma once
#include "cuda/include/collective.cuh"

namespace ks {

// Returns count + (a < b). The carry of ~a + b does it in half the instructions.
template <class Key> __device__ __forceinline__ u32 count_if_less(u32 count, Key a, Key b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Key) == 4) {
    asm("{.reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, 0;}" : "+r"(count) : "r"(~a), "r"(b));
    return count;
  }
#endif
  return count + (a < b);
}

// Holds the K least keys so far, in order, and their positions.
template <class Key, int K> struct ThreadTopK {
  Key keys[K];
  u32 positions[K];

  // `held` keys are there already. A new key passes only greater ones, so the earlier of equals stays ahead.
  __device__ __forceinline__ void insert(Key key, u32 position, int held) {
#pragma unroll
    for (int j = K - 1; j >= 0; --j) {
      if (j > held || (j < held && key >= keys[j])) continue;
      const int ahead = max(j - 1, 0);
      const bool passes = j > 0 && key < keys[ahead];
      keys[j] = passes ? keys[ahead] : key;
      positions[j] = passes ? positions[ahead] : position;
    }
  }
};

// Returns how many of the first `count` lanes have a lesser key, or an equal one in an earlier lane. The other lanes
// must hold the greatest key, and each gets its own number.
template <class Key> __device__ __forceinline__ u32 rank_among_lanes(Key key, u32 count) {
  u32 rank = 0;
#pragma unroll
  for (int first = 0; first < WARP; first += 4) {
    if (first >= count) break;
#pragma unroll
    for (int other = first; other < first + 4; ++other) {
      rank = count_if_less(rank, ~__shfl_sync(ALL_LANES, ~key, other), key);
    }
  }
  if (lane_index() >= count) rank = lane_index();
  // Ties make the ranks smaller. Finding them is slow, and seldom needed.
  if (warp_reduce(rank, Plus()) == WARP * (WARP - 1) / 2) return rank;
  const u32 ties = __popc(__match_any_sync(ALL_LANES, key) & lanes_below());
  return lane_index() < count ? rank + ties : rank;
}

}  // namespace ks
