// Each write is one cooperative kernel, whose phases are separated by grid barriers. It skips the phases that its batch
// turns out not to need, on conditions that every thread reads alike after a barrier. This file has what they share.
#pragma once
#include "cuda/include/grid.cuh"
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

constexpr int BLOCKS_PER_SM = MAX_THREADS_PER_SM > 1024 ? 3 : 2;
using Ranks = GridBitRanks<THREADS>;
static_assert(Ranks::MAX_BLOCKS == MAX_BLOCKS);

struct Tallies {
  u64 old_count, missing, added, repeated, erased, holes, filled;
};
static_assert(sizeof(Tallies) <= RECORD_BYTES);

struct Scratch { KS_FIELDS(hashing, Scratch) };

// Holds the header as the call found it. The call owns the marks from `clock + 1` to `clock + 1 + n`.
struct Call {
  i64 count;
  u64 seed;
  u32 clock;
  u32* barrier;

  __device__ void sync() const { grid_sync(barrier); }
};

// Works like `grid_stride_by_warp`, but a few scouts go ahead. They settle the frequent keys, so that the others read
// those from their caches, where tens of thousands would otherwise queue for an atomic on one address.
template <class Visit> __device__ __forceinline__ void after_scouts(const Call& call, i64 n, Visit visit) {
  for (i64 begin = 0, end = n > 16 * SCOUTS ? SCOUTS : n;; begin = end, end = n) {
    grid_stride_by_warp(begin, end, visit);
    if (end == n) return;
    call.sync();
  }
}

// Once this returns, the header may be written. Marks start over when the clock would wrap, every 2^32 keys.
template <class T> __device__ __forceinline__ Call begin_call(const T& table, i64 n, const Scratch& scratch) {
  Header* header = table.header;
  Call call = {i64(header->count), header->seed, header->clock, &header->barrier};
  if (thread_in_grid() == 0) *scratch.tallies = {u64(call.count)};
  if constexpr (T::IN_ROWS) grid_stride(ceil_div<i64>(n, WARP), [&](i64 word) { scratch.firsts[word] = 0; });
  if (T::VALUES && call.clock + n + 1 > 0xffffffffll) {
    i64 cells = T::IN_ROWS ? table.rows : table.slots.size + SPARE_SLOTS;
    grid_stride(cells, [&](i64 cell) { *table.mark_of(cell) = 0; });
    call.clock = 0;
  }
  call.sync();
  if (T::VALUES && thread_in_grid() == 0) header->clock = call.clock + u32(n) + 1;
  return call;
}

}  // namespace ks::hashing
