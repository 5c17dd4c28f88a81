// Weighted radix select by a cluster: it finds where the weights of the greatest keys add up to a given amount.
//
// Keys are distinct 64-bit words that the caller produces anew in each pass, so they need no storage. A pass bins the
// range that is left, not a fixed digit. Each block fills its own histogram and reads all of them between two cluster
// barriers, so all threads narrow the range alike, and no histogram is cleared while another block reads it.
#pragma once
#include "cuda/include/cluster_group.cuh"

namespace ks {

// With this weight, a select counts keys.
struct UnitWeight {};

// Makes 64-bit sums from 32-bit atomics: whoever wraps the low word carries into the high one.
template <int THREADS> struct alignas(16) WeightHistogram {
  static constexpr int BINS = 2 * THREADS;
  static_assert((BINS & (BINS - 1)) == 0);
  u32 words[BINS][2];

  __device__ void add(int bin, UnitWeight) { atomicAdd(&words[bin][0], 1u); }
  __device__ void add(int bin, u64 weight) {
    u32 low = u32(weight);
    u32 high = u32(weight >> 32) + (atomicAdd(&words[bin][0], low) + low < low);
    if (high) atomicAdd(&words[bin][1], high);
  }
};

// Returns a threshold that keeps the fewest greatest keys whose weights reach `needed`, or `low` if all fall short.
// The threshold must lie from `low` to `high`, and no key may exceed `high`.
// - `visit(low, high, offer)` calls `offer(key, weigh)` for at least this thread's keys in that range, where `weigh()`
//   gives the key's weight, a `u64` or a `UnitWeight`.
// - `least_weight(low)` is at most the weight of any key from `low` up.
template <int THREADS, class Visit, class LeastWeight>
__device__ __forceinline__ u64 weighted_radix_select(
    const ClusterGroup<THREADS>& group, u64 needed, u64 low, u64 high, Visit visit, LeastWeight least_weight,
    WeightHistogram<THREADS>& histogram, BlockScratch& scratch) {
  using TwoBins = Pack<u64, 2>;
  TwoBins* bins = reinterpret_cast<TwoBins*>(&histogram) + threadIdx.x;
  const int bin_bits = 31 - __clz(WeightHistogram<THREADS>::BINS);
  while (low < high) {
    int shift = max(0, 64 - __clzll(high - low) - bin_bits);
    *bins = {};
    __syncthreads();
    visit(low, high, [&](u64 key, auto weigh) {
      if (u64 behind = high - key; behind <= high - low) histogram.add(int(behind >> shift), weigh());
    });
    cluster_sync();
    u64 even = 0, odd = 0;
#pragma unroll 2
    for (int block = 0; block < group.size; ++block) {
      TwoBins theirs = *cluster_map(bins, block);
      even += theirs.at[0];
      odd += theirs.at[1];
    }
    LazyBlockScan<THREADS> scan(even + odd, scratch.scan);
    u64 &bin = scratch.words[0], &needed_in_bin = scratch.words[1], &bin_weight = scratch.words[2];
    if (u64 offset = scan.offset_of(needed - 1); offset < scan.own) {
      bool is_odd = offset >= even;
      bin = 2 * threadIdx.x + is_odd;
      needed_in_bin = offset + 1 - (is_odd ? even : 0);
      bin_weight = is_odd ? odd : even;
    }
    cluster_sync();
    if (scan.total < needed) break;
    high -= bin << shift;
    low = max(low, high - min(high, (1ull << shift) - 1));
    needed = needed_in_bin;
    if (bin_weight - needed < least_weight(low)) break;  // No key of this bin can be spared.
  }
  return low;
}

}  // namespace ks
