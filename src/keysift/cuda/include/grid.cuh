// Work that a whole one-dimensional grid shares: grid-stride loops, a sum, and a rank scan over a bit vector.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"

namespace ks {

#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int MAX_THREADS_PER_SM = 2048;
#elif __CUDA_ARCH__ > 800
constexpr int MAX_THREADS_PER_SM = 1536;
#else
constexpr int MAX_THREADS_PER_SM = 1024;
#endif

// Calls `visit(i, i < end)` with whole warps. The lanes meet after each visit, because lanes that drift apart no longer
// coalesce their reads.
template <class Visit> __device__ __forceinline__ void grid_stride_by_warp(i64 begin, i64 end, Visit visit) {
  for (i64 i = begin + thread_in_grid(); i - lane_index() < end; i += threads_in_grid()) {
    visit(i, i < end);
    __syncwarp();
  }
}

// Calls `visit(i)` for each `i` below `n`.
template <class Visit> __device__ __forceinline__ void grid_stride(i64 n, Visit visit) {
  grid_stride_by_warp(0, n, [&](i64 i, bool live) {
    if (live) visit(i);
  });
}

// Adds the numbers of all the block's threads to `*total` with one atomic. The whole block calls.
__device__ __forceinline__ void add_block_sum(u64* total, u32 number) {
  __shared__ u32 scratch[WARP];
  u32 sum = block_reduce(number, 0u, Plus(), scratch);
  if (threadIdx.x == 0 && sum) atomicAdd(total, u64(sum));
  __syncthreads();
}

// Counts the set bits before any position of a bit vector, for a cooperative grid of blocks of THREADS. Each block
// scans a run of words, and after a grid barrier each block scans the totals of all blocks.
template <int THREADS> struct GridBitRanks {
  static constexpr int MAX_BLOCKS = 2 * THREADS;
  const u32* bits;
  const u32* in_block;
  const u32* before_block;
  u32 words_of_block;
  i64 total;

  // The whole grid calls, once the `n` bits are visible to it. `scratch` has MAX_BLOCKS more words than `bits`.
  __device__ __forceinline__ GridBitRanks(u32* barrier, const u32* bits, i64 n, u32* scratch) : bits(bits) {
    __shared__ u32 before[MAX_BLOCKS], partial[WARP];
    u32 words = ceil_div<i64>(n, WARP), sum = 0;
    words_of_block = ceil_div<u32>(words, gridDim.x);
    u32 begin = blockIdx.x * words_of_block, end = min(words, begin + words_of_block);
    for (u32 word = begin + threadIdx.x; word - threadIdx.x < end; word += THREADS) {
      Scanned<u32> scanned = block_scan<u32>(word < end ? __popc(bits[word]) : 0, partial);
      if (word < end) scratch[MAX_BLOCKS + word] = sum + scanned.before;
      sum += scanned.total;
      __syncthreads();
    }
    if (threadIdx.x == 0) scratch[blockIdx.x] = sum;
    grid_sync(barrier);
    u32 block = 2 * threadIdx.x;
    u32 even = block < gridDim.x ? scratch[block] : 0, odd = block + 1 < gridDim.x ? scratch[block + 1] : 0;
    Scanned<u32> scanned = block_scan(even + odd, partial);
    before[block] = scanned.before, before[block + 1] = scanned.before + even;
    __syncthreads();
    in_block = scratch + MAX_BLOCKS, before_block = before, total = scanned.total;
  }

  __device__ bool has(u32 i) const { return bits[i / WARP] >> i % WARP & 1; }

  __device__ u32 before(u32 i) const {
    u32 word = i / WARP;
    return before_block[word / words_of_block] + in_block[word] + __popc(bits[word] & ((1u << i % WARP) - 1));
  }
};

}  // namespace ks
