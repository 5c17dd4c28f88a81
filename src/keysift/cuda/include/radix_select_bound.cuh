// Approximate radix select by one block, on 32-bit keys that its threads hold in registers. It takes a byte in each
// pass and stops once a bin is sparse enough, so it gives only a lower bound on the k-th greatest key.
// Each pass has a histogram of its own, so none is cleared while it is read.
#pragma once
#include "cuda/include/collective.cuh"

namespace ks {

struct alignas(16) RadixBoundScratch {
  u32 histograms[4][256];  // They must start as zeros.
  u32 prefix, remaining;
};

// Returns a key that at least k of the block's items reach, looking at no more than `bytes` bytes of each key.
// The block must have k items or more.
template <class Item, int N, class KeyOf>
__device__ __forceinline__ u32 radix_select_bound(
    int k, const Pack<Item, N>& items, KeyOf key_of, int bytes, RadixBoundScratch& scratch) {
  u32 slack = k / 4, remaining = k, prefix = 0;  // The prefix is of the keys' complements, so the greatest come first.
#pragma unroll 1
  for (int pass = 0;; ++pass) {
    int shift = 24 - 8 * pass;
    u32* histogram = scratch.histograms[pass];
#pragma unroll
    for (Item item : items.at) {
      u32 byte = (~key_of(item) >> shift) - (prefix << 8);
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
        scratch.prefix = prefix << 8 | (lane_index() * 8 + bin);
        scratch.remaining = remaining - before - passed;
      }
    }
    __syncthreads();
    prefix = scratch.prefix;
    remaining = scratch.remaining;
    if (pass + 1 == bytes || (pass > 0 && histogram[prefix & 255] <= remaining + slack)) return ~prefix << shift;
  }
}

}  // namespace ks
