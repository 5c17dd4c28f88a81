// What the writes share. Each is one cooperative kernel, whose phases are apart by barriers; it skips the phases that
// its batch turns out not to need, on conditions that every thread reads alike after a barrier.
#pragma once
#include "hashing/table.cuh"
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"

constexpr int THREADS = 512;
constexpr int MOST_BLOCKS = 2 * THREADS;
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int RESIDENT_THREADS = 2048;
#elif __CUDA_ARCH__ > 800
constexpr int RESIDENT_THREADS = 1536;
#else
constexpr int RESIDENT_THREADS = 1024;
#endif
constexpr int BLOCKS_AT_ONCE = RESIDENT_THREADS > 1024 ? 3 : 2;

struct Tallies {
  u64 old_count, missing, added, repeated, erased, holes, filled;
};

// A call's workspace. cuda.py leaves out what the call cannot need.
struct Scratch {
  Tallies* tallies;
  i64* where;    // For each position: its slot or its cell, as each phase says.
  u32* firsts;   // A bit for each position.
  u32* ranks;    // A word for each 32 positions, after one for each block.
  u32* seen;     // Two words for each position; null unless the table is fixed.
  u8* admitted;  // A byte for each position, likewise.
};

// The header as the call found it. The call owns the marks from `clock + 1` to `clock + 1 + n`.
struct Call {
  i64 count;
  u64 seed;
  u32 clock;
  u32* barrier;

  __device__ void sync() const { grid_sync(barrier); }
};

// Calls `visit(i, i < end)` with whole warps. Their lanes meet after each visit: left to drift apart, they would read
// the batch one element at a time.
template <class Visit> __device__ __forceinline__ void for_each_by_warp(i64 begin, i64 end, Visit visit) {
  for (i64 i = begin + thread_in_grid(); i - lane_index() < end; i += threads_in_grid()) {
    visit(i, i < end);
    __syncwarp();
  }
}

template <class Visit> __device__ __forceinline__ void for_each(i64 n, Visit visit) {
  for_each_by_warp(0, n, [&](i64 i, bool live) {
    if (live) visit(i);
  });
}

// Like `for_each_by_warp`, but a few scouts go ahead. They settle the frequent keys, so that the others read those from
// their caches, where tens of thousands would otherwise queue for an atomic on one address.
template <class Visit> __device__ __forceinline__ void after_scouts(const Call& call, i64 n, Visit visit) {
  constexpr i64 SCOUTS = 2048;
  for (i64 begin = 0, end = n > 16 * SCOUTS ? SCOUTS : n;; begin = end, end = n) {
    for_each_by_warp(begin, end, visit);
    if (end == n) return;
    call.sync();
  }
}

// Adds all threads' numbers to `*total`, with one atomic for each block.
__device__ __forceinline__ void add_up(u64* total, u32 number) {
  __shared__ u32 scratch[WARP];
  u32 sum = block_reduce(number, 0u, Plus(), scratch);
  if (threadIdx.x == 0 && sum) atomicAdd(total, u64(sum));
  __syncthreads();
}

template <class Word> __device__ __forceinline__ void raise_to(Word* word, Word value) {
  if (__ldca(word) < value) post_max(word, value);
}

// Once this returns, the header may be written. Marks start over when the clock would wrap, every 2^32 keys.
template <class T> __device__ __forceinline__ Call begin_call(const T& table, i64 n, const Scratch& scratch) {
  Header* header = table.header;
  Call call = {i64(header->count), header->seed, header->clock, &header->barrier};
  if (thread_in_grid() == 0) *scratch.tallies = {u64(call.count)};
  if constexpr (T::IN_ROWS) for_each(ceil_div<i64>(n, WARP), [&](i64 word) { scratch.firsts[word] = 0; });
  if (T::VALUES && call.clock + n + 1 > 0xffffffffll) {
    for_each(T::IN_ROWS ? table.rows : table.slots.size + SPARE_SLOTS, [&](i64 cell) { *table.mark_of(cell) = 0; });
    call.clock = 0;
  }
  call.sync();
  if (T::VALUES && thread_in_grid() == 0) header->clock = call.clock + u32(n) + 1;
  return call;
}

// Counts the set bits before any position. Each block scans a run of words; then each adds up all blocks' totals.
struct Ranks {
  const u32* bits;
  const u32* in_block;
  const u32* before_block;
  u32 words_of_block;
  i64 total;

  // The bits must be complete. Includes a barrier.
  __device__ __forceinline__ Ranks(const Call& call, const u32* bits, i64 n, u32* scratch) : bits(bits) {
    __shared__ u32 before[MOST_BLOCKS], partial[WARP];
    u32 words = ceil_div<i64>(n, WARP), sum = 0;
    words_of_block = ceil_div<u32>(words, gridDim.x);
    u32 begin = blockIdx.x * words_of_block, end = min(words, begin + words_of_block);
    for (u32 word = begin + threadIdx.x; word - threadIdx.x < end; word += THREADS) {
      Scanned<u32> scanned = block_scan<u32>(word < end ? __popc(bits[word]) : 0, partial);
      if (word < end) scratch[MOST_BLOCKS + word] = sum + scanned.before;
      sum += scanned.total;
      __syncthreads();
    }
    if (threadIdx.x == 0) scratch[blockIdx.x] = sum;
    call.sync();
    u32 block = 2 * threadIdx.x;
    u32 even = block < gridDim.x ? scratch[block] : 0, odd = block + 1 < gridDim.x ? scratch[block + 1] : 0;
    Scanned<u32> scanned = block_scan(even + odd, partial);
    before[block] = scanned.before, before[block + 1] = scanned.before + even;
    __syncthreads();
    in_block = scratch + MOST_BLOCKS, before_block = before, total = scanned.total;
  }

  __device__ bool has(u32 i) const { return bits[i / WARP] >> i % WARP & 1; }

  __device__ u32 before(u32 i) const {
    u32 word = i / WARP;
    return before_block[word / words_of_block] + in_block[word] + __popc(bits[word] & ((1u << i % WARP) - 1));
  }
};
