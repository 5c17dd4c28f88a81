// Stable stream compaction by a cooperative grid, with one barrier. Each warp has its own run of items and flags.
#pragma once
#include "cuda/include/grid.cuh"
#include "hashing/eviction/tuning.py.cuh"

namespace ks::hashing {

// Scans the numbers of all the grid's threads, across a barrier. `totals` has a word for each block, and another
// barrier must pass before it is used again.
__device__ __forceinline__ Scanned<u32> grid_scan(u32* barrier, u32* totals, u32 number) {
  __shared__ u32 partial[WARP], before_block;
  Scanned<u32> in_block = block_scan(number, partial);
  if (threadIdx.x == 0) totals[blockIdx.x] = in_block.total;
  grid_sync(barrier);
  Scanned<u32> blocks = block_scan(threadIdx.x < gridDim.x ? totals[threadIdx.x] : 0, partial);
  if (threadIdx.x == blockIdx.x) before_block = blocks.before;
  __syncthreads();
  return {before_block + in_block.before, blocks.total};
}

struct Compaction {
  u32* flags;
  u32 begin, end;  // The warp has these words of flags.
  u32 before, total;

  // Counts the `i` below `n` for which `keep(i, load(i))` holds. `load` may be called again, or for a neighbour.
  // `scratch` has `flag_bytes(n)`, and another barrier must pass before it is used again.
  template <class Load, class Keep>
  __device__ __forceinline__ Compaction(u32* barrier, u32* scratch, u32 n, Load load, Keep keep)
      : flags(scratch + EVICT_THREADS) {
    u32 words = ceil_div<i64>(n, WARP), share = ceil_div<u32>(words, threads_in_grid() / WARP), kept = 0;
    begin = thread_in_grid() / WARP * share, end = min(words, begin + share);
    for (u32 word = begin; word < end; word += SCAN_AHEAD) {
      decltype(load(0u)) items[SCAN_AHEAD];
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k) items[k] = load(min(min(word + k, end - 1) * WARP + lane_index(), n - 1));
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k) {
        u32 i = (word + k) * WARP + lane_index();
        u32 lanes = __ballot_sync(ALL_LANES, word + k < end && i < n && keep(i, items[k]));
        if (word + k < end && lane_index() == 0) flags[word + k] = lanes, kept += __popc(lanes);
      }
    }
    Scanned<u32> scanned = grid_scan(barrier, scratch, kept);
    before = __shfl_sync(ALL_LANES, scanned.before, 0), total = scanned.total;
  }

  // Calls `emit(i, how many were kept before it, load(i))` for each that was kept.
  template <class Load, class Emit> __device__ __forceinline__ void for_each(Load load, Emit emit) const {
    u32 rank = before;
    for (u32 word = begin; word < end; word += SCAN_AHEAD) {
      decltype(load(0u)) items[SCAN_AHEAD] = {};
      u32 lanes[SCAN_AHEAD];
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k) lanes[k] = word + k < end ? flags[word + k] : 0;
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k)
        if (lanes[k] >> lane_index() & 1) items[k] = load((word + k) * WARP + lane_index());
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k) {
        if (lanes[k] >> lane_index() & 1)
          emit((word + k) * WARP + lane_index(), rank + __popc(lanes[k] & lanes_below()), items[k]);
        rank += __popc(lanes[k]);
      }
      __syncwarp();
    }
  }
};

}  // namespace ks::hashing
