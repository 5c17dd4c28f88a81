// Each write is one cooperative kernel, whose phases are separated by grid barriers. It skips the phases that its batch
// turns out not to need, on conditions that every thread reads alike after a barrier. This file has what they share.
#pragma once
#include "cuda/include/grid.cuh"
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

constexpr int BLOCKS_PER_SM = MAX_THREADS_PER_SM > 1024 ? WRITERS_PER_SM : 2;
using Ranks = GridBitRanks<THREADS>;
static_assert(Ranks::MAX_BLOCKS == MAX_BLOCKS);

struct Tallies {
  u64 has_frequent, missing, known, added, repeated, erased, holes, filled, round, zero_signs, nan_ones, nan_zeros;
};
static_assert(sizeof(Tallies) <= RECORD_BYTES);

struct Scratch { KS_FIELDS(hashing, Scratch) };

// Holds the header as the call found it. The call owns the marks from `clock + 1` to `clock + 1 + n`.
struct Call {
  i64 count;
  u64 seed;
  u32 clock;
  u32* barrier;
  bool has_frequent;  // Some keys of a long batch are frequent.

  __device__ void sync() const { grid_sync(barrier); }
};

// Calls `visit(begin, end)` for the positions below `n`, letting a few scouts go ahead. They settle the frequent keys,
// so that the others read those from their caches, where thousands would otherwise queue for an atomic on one address.
template <class Visit> __device__ __forceinline__ void in_stages(const Call& call, i64 n, Visit visit) {
  for (i64 begin = 0, end = call.has_frequent ? SCOUTS : n;; begin = end, end = n) {
    visit(begin, end);
    if (end == n) return;
    call.sync();
  }
}

// Works like `grid_stride_by_warp`, after the scouts.
template <class Visit> __device__ __forceinline__ void after_scouts(const Call& call, i64 n, Visit visit) {
  in_stages(call, n, [&](i64 begin, i64 end) { grid_stride_by_warp(begin, end, visit); });
}

// Works like `grid_stride_by_warp`, with AHEAD positions of a thread in flight. For each it calls `first(i)`, then
// `second(i, that)`, and then `visit(i, i < end, both)`. A position past the end reads as the last one.
template <int AHEAD, class Index, class First, class Second, class Visit>
__device__ __forceinline__ void grid_stride_ahead(Index begin, Index end, First first, Second second, Visit visit) {
  const Index stride = threads_in_grid();
  for (i64 start = begin + thread_in_grid() - lane_index(); start < end; start += AHEAD * stride) {
    // No sum of positions can overflow, even in 32 bits.
    const Index left = end - Index(start), lane = lane_index();
    auto position = [&](int k) { return Index(start) + min(k * stride + lane, left - 1); };
    decltype(first(begin)) firsts[AHEAD];
    decltype(second(begin, firsts[0])) seconds[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) firsts[k] = first(position(k));
#pragma unroll
    for (int k = 0; k < AHEAD; ++k)
      if (k * stride < left) seconds[k] = second(position(k), firsts[k]);
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      if (k * stride >= left) break;
      visit(Index(start) + k * stride + lane, k * stride + lane < left, firsts[k], seconds[k]);
      __syncwarp();
    }
  }
}

// Calls `visit(position, position < n, tag, what its home slot has held)` with whole warps, after the scouts.
template <bool BACKWARDS, class T, class Visit>
__device__ __forceinline__ void for_each_key(const T& table, const Call& call, const typename T::Batch& batch,
                                             Visit visit) {
  auto position = [&](u32 turn) { return BACKWARDS ? u32(batch.size) - 1 - turn : turn; };
  auto hash = [&](u32 turn) { return T::tag_of(batch[position(turn)], call.seed); };
  auto look = [&](u32 turn, u64 tag) {
    return batch.has(position(turn)) ? load_slot(table.slots.at + table.slots.home(tag)) : Slot{0, 0};
  };
  auto deliver = [&](u32 turn, bool live, u64 tag, Slot seen) { visit(position(turn), live, tag, seen); };
  in_stages(call, batch.size, [&](u32 begin, u32 end) { grid_stride_ahead<CLAIM_AHEAD>(begin, end, hash, look, deliver); });
}

// Says whether an earlier thread of the block is live and has the same tag; it may miss one, but seldom for a frequent
// tag. The whole block calls, once.
__device__ __forceinline__ bool is_overtaken(u64 tag, bool live) {
  __shared__ u64 tags[THREADS];
  __shared__ u32 earliest[2 * THREADS];
  tags[threadIdx.x] = tag, earliest[threadIdx.x] = earliest[THREADS + threadIdx.x] = THREADS;
  __syncthreads();
  u32* rival = earliest + (tag >> 20) % (2 * THREADS);
  if (live) atomicMin(rival, threadIdx.x);
  __syncthreads();
  return *rival < threadIdx.x && tags[*rival] == tag;
}

// Once this returns, the header may be written. Marks start over when the clock would wrap, every 2^32 keys. A short
// batch fetches its slots meanwhile.
template <class T>
__device__ __forceinline__ Call begin_call(const T& table, const typename T::Batch& batch, const Scratch& scratch) {
  Header* header = table.header;
  i64 n = batch.size;
  pdl_wait();
  pdl_launch_dependents();
  batch.prefetch_key(thread_in_grid());
  Call call = {i64(header->count), header->seed, header->clock, &header->barrier, false};
  if (thread_in_grid() == 0) *scratch.tallies = {};
  if (n > 16 * SCOUTS && blockIdx.x == 0) {
    i64 i = threadIdx.x * (n / THREADS);
    int repeats = __syncthreads_count(is_overtaken(T::tag_of(batch[i], call.seed), true));
    if (threadIdx.x == 0) scratch.tallies->has_frequent = repeats > 2;
  } else if (n <= threads_in_grid() && thread_in_grid() < n) {
    prefetch(table.slots.at + table.slots.home(T::tag_of(batch[thread_in_grid()], call.seed)));
  }
  if constexpr (T::IN_ROWS) grid_stride(ceil_div<i64>(n, WARP), [&](i64 word) { scratch.firsts[word] = 0; });
  if (T::VALUES && !T::COMPACT && call.clock + n + 1 > 0xffffffffll) {
    i64 cells = T::IN_ROWS ? table.rows : table.slots.size + SPARE_SLOTS;
    grid_stride(cells, [&](i64 cell) { *table.mark_of(cell) = 0; });
    call.clock = 0;
  }
  call.sync();
  call.has_frequent = n > 16 * SCOUTS && scratch.tallies->has_frequent;
  if (T::VALUES && thread_in_grid() == 0) header->clock = call.clock + u32(n) + 1;
  return call;
}

}  // namespace ks::hashing
