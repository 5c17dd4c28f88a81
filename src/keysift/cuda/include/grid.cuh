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

// Numbers the grid's threads so that consecutive warps are in different blocks. A short job is then spread evenly.
__device__ __forceinline__ u32 rank_in_grid() { return (warp_index() * gridDim.x + blockIdx.x) * WARP + lane_index(); }

// Calls `visit(i, i < end)` with whole warps. The lanes meet after each visit, because lanes that drift apart no longer
// coalesce their reads.
template <class Visit> __device__ __forceinline__ void grid_stride_by_warp(i64 begin, i64 end, Visit visit) {
  for (i64 i = begin + rank_in_grid(); i - lane_index() < end; i += threads_in_grid()) {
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
  struct alignas(8) Word {
    u32 bits, in_block;  // A copy of the bits lies beside their count, so that one random access gets both.
  };
  const Word* ranked;
  const u32* before_block;
  u32 shift;  // A block has two to this power of words.
  i64 total;

  // The whole grid calls, once the `n` bits are visible to it. `scratch` has MAX_BLOCKS words, and two for
  // each word of `bits`.
  __device__ __forceinline__ GridBitRanks(u32* barrier, const u32* bits, i64 n, u32* scratch) {
    __shared__ u32 before[MAX_BLOCKS], partial[WARP];
    u32 words = ceil_div<i64>(n, WARP), sum = 0;
    shift = bit_length((max(words, 1u) - 1) / gridDim.x);
    u32 begin = blockIdx.x << shift, end = min(words, begin + (1 << shift));
    Word* const copies = reinterpret_cast<Word*>(scratch + MAX_BLOCKS);
    for (u32 word = begin + threadIdx.x; word - threadIdx.x < end; word += THREADS) {
      const u32 own = word < end ? bits[word] : 0;
      Scanned<u32> scanned = block_scan<u32>(__popc(own), partial);
      if (word < end) copies[word] = {own, sum + scanned.before};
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
    ranked = copies, before_block = before, total = scanned.total;
  }

  __device__ bool has(u32 i) const { return ranked[i / WARP].bits >> i % WARP & 1; }

  __device__ u32 before(u32 i) const {
    const Word word = ranked[i / WARP];
    return before_block[i / WARP >> shift] + word.in_block + __popc(word.bits & ((1u << i % WARP) - 1));
  }
};

}  // namespace ks
