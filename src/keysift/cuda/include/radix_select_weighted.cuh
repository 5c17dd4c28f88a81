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

// Holds the keys from `low` to `high`, among which the greatest must still give the weight `needed`.
struct WeightedRange {
  u64 low, high, needed;
  u64 weight;  // That of all keys in the range. A pass sets it.
};

// Makes one pass, which narrows the range to the bin where the weights reach `needed`. If they all fall short, it
// returns false and leaves the range's ends alone. `visit(offer)` calls `offer(key, weigh)` for at least this thread's
// keys in the range, where `weigh()` gives the key's weight, a `u64` or a `UnitWeight`.
template <int THREADS, class Visit>
__device__ __forceinline__ bool weighted_radix_pass(
    const ClusterGroup<THREADS>& group, WeightedRange& range, Visit visit, WeightHistogram<THREADS>& histogram,
    BlockScratch& scratch) {
  using TwoBins = Pack<u64, 2>;
  TwoBins* bins = reinterpret_cast<TwoBins*>(&histogram) + threadIdx.x;
  const u64 high = range.high, span = high - range.low;
  const int shift = max(0, bit_length(span) - bit_length(WeightHistogram<THREADS>::BINS - 1));
  *bins = {};
  __syncthreads();
  visit([&](u64 key, auto weigh) {
    if (u64 behind = high - key; behind <= span) histogram.add(int(behind >> shift), weigh());
  });
  cluster_sync();
  u64 even = 0, odd = 0;
#pragma unroll 4
  for (int block = 0; block < group.size; ++block) {
    TwoBins theirs = *cluster_map(bins, block);
    even += theirs.at[0];
    odd += theirs.at[1];
  }
  LazyBlockScan<THREADS> scan(even + odd, scratch.scan);
  u64 &bin = scratch.words[0], &needed_in_bin = scratch.words[1], &bin_weight = scratch.words[2];
  if (u64 offset = scan.offset_of(range.needed - 1); offset < scan.own) {
    bool is_odd = offset >= even;
    bin = 2 * threadIdx.x + is_odd;
    needed_in_bin = offset + 1 - (is_odd ? even : 0);
    bin_weight = is_odd ? odd : even;
  }
  cluster_sync();
  range.weight = scan.total;
  if (scan.total < range.needed) return false;
  range.high -= bin << shift;
  range = {max(range.low, range.high - min(range.high, (1ull << shift) - 1)), range.high, needed_in_bin, bin_weight};
  return true;
}

}  // namespace ks
