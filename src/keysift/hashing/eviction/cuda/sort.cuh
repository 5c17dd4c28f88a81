// A stable LSD radix sort of entries within a cooperative kernel, which skips the bits in which they all agree.
// Each block has a run of the entries, and a thread for each digit. Barriers separate counting from scattering.
#pragma once
#include "cuda/include/grid.cuh"
#include "hashing/eviction/cuda/usage.cuh"

namespace ks::hashing {

struct EntrySort {
  static constexpr int DIGITS = EVICT_THREADS, WARPS = EVICT_THREADS / WARP;
  u32* barrier;
  u32* counts;  // Each thread of the grid has a word.
  u32 n, blocks, begin, end;

  // Every block reads the counts of all others, so a short sort gives several tiles to each of a few.
  __device__ __forceinline__ EntrySort(u32* barrier, u32* counts, u32 n) : barrier(barrier), counts(counts), n(n) {
    u32 tiles = ceil_div<u32>(n, EVICT_THREADS), share = max(ceil_div(tiles, gridDim.x), min(4u, tiles / 48 + 1));
    blocks = ceil_div(tiles, share);
    begin = min(blockIdx.x * share, tiles) * EVICT_THREADS, end = min(n, begin + share * EVICT_THREADS);
  }

  // Returns the bits in which the entries differ.
  __device__ __forceinline__ Entry varying_bits(const Entry* entries) const {
    __shared__ u64 partial[2][WARP];
    auto in_block = [&](Entry mine) {
      auto either = [](u64 a, u64 b) { return a | b; };
      return Entry{block_reduce(mine.low, 0ull, either, partial[0]), block_reduce(mine.high, 0ull, either, partial[1])};
    };
    Entry *of_blocks = reinterpret_cast<Entry*>(counts), first = entries[0], mine = {0, 0};
#pragma unroll 4
    for (u32 i = begin + threadIdx.x; i < end; i += EVICT_THREADS)
      mine = {mine.low | (entries[i].low ^ first.low), mine.high | (entries[i].high ^ first.high)};
    mine = in_block(mine);
    if (threadIdx.x == 0) of_blocks[blockIdx.x] = mine;
    grid_sync(barrier);
    mine = in_block(threadIdx.x < blocks ? of_blocks[threadIdx.x] : Entry{0, 0});
    grid_sync(barrier);
    return mine;
  }

  template <class Digit> __device__ __forceinline__ void pass(const Entry* from, Entry* to, Digit digit_of) const {
    __shared__ u32 next[DIGITS], partial[WARP];
    __shared__ Pack<u8, WARPS> of_warps[DIGITS];
    next[threadIdx.x] = 0, of_warps[threadIdx.x] = {};
    __syncthreads();
#pragma unroll 4
    for (u32 i = begin + threadIdx.x; i < end; i += EVICT_THREADS) atomicAdd(next + digit_of(from[i]), 1u);
    __syncthreads();
    counts[thread_in_grid()] = next[threadIdx.x];
    grid_sync(barrier);
    if (begin < end) {
      Entry ahead = from[min(begin + threadIdx.x, n - 1)];
      u32 total = 0, earlier = 0;
#pragma unroll 8
      for (u32 block = 0; block < blocks; ++block) {
        u32 count = counts[block * DIGITS + threadIdx.x];
        total += count, earlier += block < blockIdx.x ? count : 0;
      }
      next[threadIdx.x] = block_scan(total, partial).before + earlier;
      auto in_warps_before = [&](u32 digit, int warps) {
        Pack<u8, WARPS> all = of_warps[digit];
        u32 sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) sum += warp < warps ? all.at[warp] : 0;
        return sum;
      };
      for (u32 i = begin + threadIdx.x; i - threadIdx.x < end; i += EVICT_THREADS) {
        Entry entry = ahead;
        ahead = from[min(i + EVICT_THREADS, n - 1)];
        u32 digit = digit_of(entry), alike = __match_any_sync(ALL_LANES, i < end ? digit : DIGITS);
        u32 in_warp = __popc(alike & lanes_below());
        if (i < end && in_warp == 0) of_warps[digit].at[warp_index()] = __popc(alike);
        __syncthreads();
        if (i < end) to[next[digit] + in_warps_before(digit, warp_index()) + in_warp] = entry;
        __syncthreads();
        next[threadIdx.x] += in_warps_before(threadIdx.x, WARPS), of_warps[threadIdx.x] = {};
        __syncthreads();
      }
    }
    grid_sync(barrier);
  }

  // The whole grid calls, once the entries are visible to it. Returns whichever array then holds them, after a barrier.
  __device__ __forceinline__ Entry* run(Entry* entries, Entry* spare, bool rows_ascend) const {
    Entry varying = varying_bits(entries);
    if (rows_ascend) varying.low &= ~0xffffffffull;
    while (varying.low | varying.high) {
      bool high = !varying.low;
      int shift = __ffsll(high ? varying.high : varying.low) - 1;
      pass(entries, spare, [&](Entry entry) { return u32((high ? entry.high : entry.low) >> shift) % DIGITS; });
      u64 left = ~(u64(DIGITS - 1) << shift);
      varying = high ? Entry{0, varying.high & left} : Entry{varying.low & left, varying.high};
      Entry* sorted = spare;
      spare = entries, entries = sorted;
    }
    return entries;
  }
};

}  // namespace ks::hashing
