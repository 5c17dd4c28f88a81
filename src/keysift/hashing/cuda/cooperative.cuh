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
  u64 bound, missing, distinct, known, added, repeated, erased, holes, filled, round, zero_signs, nan_ones, nan_zeros;
};
static_assert(sizeof(Tallies) <= RECORD_BYTES);

struct Scratch {
  KS_FIELDS(hashing, Scratch)

  // Reads `where` in a grid-stride loop up to `n`, and starts to fetch it for a later round.
  __device__ i64 where_at(i64 i, i64 n) const {
    if (i64 later = i + 2 * threads_in_grid(); later < n) prefetch(where + later);
    return where[i];
  }
};

// Holds the header as the call found it. The call owns the marks from `clock + 1` to `clock + 1 + n`.
struct Call {
  i64 count;
  u64 seed;
  u32 clock;
  u32* barrier;

  __device__ void sync() const { grid_sync(barrier); }
};

// Works like `grid_stride_by_warp`, with AHEAD positions of a thread in flight. For each it calls `first(i)`, then
// `second(i, that)`, and then `visit(i, i < end, both)`. A position past the end reads as the last one.
template <int AHEAD, class Index, class First, class Second, class Visit>
__device__ __forceinline__ void grid_stride_ahead(Index begin, Index end, First first, Second second, Visit visit) {
  const Index stride = threads_in_grid();
  for (i64 start = begin + rank_in_grid() - lane_index(); start < end; start += AHEAD * stride) {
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

// Says whether an earlier thread of the block has the same name, unless that is zero. It may miss one, but seldom for
// a frequent name. The whole block calls, and a barrier must pass before it calls again.
__device__ __forceinline__ bool is_overtaken(u32 name) {
  __shared__ u32 names[THREADS], earliest[2 * THREADS];
  names[threadIdx.x] = name, earliest[threadIdx.x] = earliest[THREADS + threadIdx.x] = THREADS;
  __syncthreads();
  u32* rival = earliest + __umulhi(name * 0x9e3779b1u, 2 * THREADS);
  if (name) atomicMin(rival, threadIdx.x);
  __syncthreads();
  return name && *rival < threadIdx.x && names[*rival] == name;
}

// Works like `grid_stride_by_warp`, but in the first round a block sends one scout for each `name_of(i)` ahead of the
// others. Those then read from their cache what the scout has settled, where thousands would otherwise queue for an
// atomic on one address. A visit that is not live may be for any position.
template <class Name, class Visit> __device__ __forceinline__ void after_scouts(u32 n, Name name_of, Visit visit) {
  u32 i = rank_in_grid();
  bool is_late = is_overtaken(i < n ? name_of(i) : 0), live = i < n && !is_late;
#pragma unroll 1
  for (bool again = __syncthreads_or(is_late);;) {
    visit(i, live);
    __syncwarp();
    if (again) {
      __syncthreads();
      again = false, live = is_late;
    } else {
      if (i - lane_index() + threads_in_grid() >= n) return;
      i += u32(threads_in_grid()), live = i < n;
    }
  }
}

// Calls `visit(position, live, tag)` with whole warps, after the scouts. The tag means nothing unless it is live.
template <bool BACKWARDS, class T, class Visit>
__device__ __forceinline__ void for_each_key(const Call& call, const typename T::Batch& batch, Visit visit) {
  auto position = [&](u32 turn) { return BACKWARDS ? u32(batch.size) - 1 - turn : turn; };
  auto tag_at = [&](u32 turn) { return T::tag_of(batch[position(turn)], call.seed); };
  auto name_of = [&](u32 turn) { return batch.has(position(turn)) ? u32(tag_at(turn) >> 32) : 0; };
  after_scouts(batch.size, name_of, [&](u32 turn, bool live) {
    batch.prefetch_key(position(turn + u32(threads_in_grid())));
    visit(position(turn), live, live ? tag_at(turn) : 0);
  });
}

// Once this returns, the header may be written. Marks start over when the clock would wrap, every 2^32 keys. A short
// batch fetches its slots meanwhile.
template <class T>
__device__ __forceinline__ Call begin_call(const T& table, const typename T::Batch& batch, const Scratch& scratch) {
  Header* header = table.header;
  i64 n = batch.size, own = rank_in_grid();
  batch.prefetch_key(own);
  pdl_wait();
  pdl_launch_dependents();
  Call call = {i64(header->count), header->seed, header->clock, &header->barrier};
  if (own == 0) *scratch.tallies = {};
  if constexpr (T::IN_ROWS) grid_stride(ceil_div<i64>(n, WARP), [&](i64 word) { scratch.firsts[word] = 0; });
  if (T::VALUES && !T::COMPACT && call.clock + n + 1 > 0xffffffffll) {
    i64 cells = T::IN_ROWS ? table.rows : table.slots.size + SPARE_SLOTS;
    grid_stride(cells, [&](i64 cell) { *table.mark_of(cell) = 0; });
    call.clock = 0;
  }
  u32 arrival = grid_arrive(call.barrier);
  if (n <= threads_in_grid() && own < n) prefetch(table.slots.at + table.slots.home(T::tag_of(batch[own], call.seed)));
  grid_wait(call.barrier, arrival);
  if (T::VALUES && own == 0) header->clock = call.clock + u32(n) + 1;
  return call;
}

}  // namespace ks::hashing
