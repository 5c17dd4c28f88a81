// Insertion with exact LRU or LFU eviction, as one cooperative kernel. Its phases, between barriers, are: find and use
// the keys that are present; find the first occurrence of each other key in a scratch hash set; choose victims; give
// their rows to the new keys; erase their slots; and claim slots for the new keys.
#pragma once
#include "hashing/cuda/capacity.cuh"
#include "hashing/eviction/cuda/slots.cuh"
#include "hashing/eviction/cuda/victims.cuh"

namespace ks::hashing {

// Calls `visit(i)` for each `i` below `n`. A few items go to all multiprocessors, and to only some lanes of each warp,
// because a warp takes as long as all the different paths of its lanes together.
template <class Visit> __device__ __forceinline__ void spread_over_grid(u32 n, Visit visit) {
  u32 warps = threads_in_grid() / WARP, lanes = min(ceil_div<i64>(n, warps), i64(WARP));
  for (i64 first = (warp_index() * gridDim.x + blockIdx.x) * lanes; first < n; first += warps * lanes) {
    if (lane_index() < lanes && first + lane_index() < n) visit(first + lane_index());
    __syncwarp();
  }
}

struct RepeatCounts {
  static constexpr int BITS = 10;
  u32 rows[1 << BITS], repeats[1 << BITS];
};

// Uses the row `row_at(i)` of each position below `n` that has one. A block counts the repeats of its frequent rows
// in shared memory, since tens of thousands of atomics would otherwise queue on one address.
template <class V, class RowAt>
__device__ __forceinline__ void use_rows(const V& victims, RepeatCounts& counts, i64 n, RowAt row_at) {
  constexpr int BITS = RepeatCounts::BITS;
  constexpr u32 NO_ROW = ~0u;
  u32 *rows = counts.rows, *repeats = counts.repeats;
  for (int cell = threadIdx.x; cell < 1 << BITS; cell += EVICT_THREADS) rows[cell] = NO_ROW, repeats[cell] = 0;
  __syncthreads();
  grid_stride(n, [&](i64 i) {
    i64 row = row_at(i);
    if (row == NONE) return;
    u32 cell = u32(row) * 0x9e3779b1u >> (32 - BITS);
    if (atomicCAS(rows + cell, NO_ROW, u32(row)) == row) atomicAdd(repeats + cell, 1u);
    else victims.use(row, 1);
  });
  __syncthreads();
  for (int cell = threadIdx.x; cell < 1 << BITS; cell += EVICT_THREADS)
    if (repeats[cell]) victims.use(rows[cell], repeats[cell]);
}

// `where` holds a row, NONE, or an entry of `seen`. This function encodes that entry, and decodes it again.
__device__ __forceinline__ i64 in_seen(i64 entry) { return NONE - 1 - entry; }

template <class T> struct EvictArguments {
  KS_FIELDS(hashing, EvictArguments)
  using Value = typename T::Value;

  // The clock stops at the end of the ids' dtype.
  __device__ i64 next_clock() const {
    constexpr i64 LATEST = Value(~0ull) >> 1;
    i64 clock = queue.header->clock;
    if (ticks) return clock + (clock < LATEST);
    return max(clock, !now_array ? now : *now_array <= LATEST ? i64(*now_array) : 0);
  }

  __device__ void set_id(i64 i, i64 row) const {
    where[i] = row;
    if constexpr (sizeof(Value) < 8) ids[i] = row;
  }
};

template <class T, bool LFU>
__global__ void __launch_bounds__(EVICT_THREADS, EVICT_BLOCKS_PER_SM)
    insert_evicting(const __grid_constant__ EvictArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& batch = arguments.batch;
  const i64 n = batch.size, count = table.header->count;
  const u64 seed = table.header->seed;
  u32* const barrier = &table.header->barrier;
  const Victims<LFU> victims = {arguments.queue, arguments.next_clock(), barrier, arguments.digit_counts};

  __shared__ RepeatCounts repeats;
  u32 missing = 0;
  use_rows(victims, repeats, n, [&](i64 i) {
    Found found = batch.has(i) ? table.find(batch[i], T::tag_of(batch[i], seed)) : Found{NONE, 0};
    i64 row = found.slot == NONE ? NONE : row_of_payload(found.payload);
    bool is_missing = row == NONE && batch.has(i);
    missing += is_missing;
    arguments.set_id(i, is_missing ? in_seen(0) : row);
    reinterpret_cast<Pack<u32, 4>*>(arguments.seen)[i] = {};
    if (arguments.is_new) arguments.is_new[i] = false;
    if (arguments.evicted) {
      arguments.evicted[i] = false;
      for (int k = 0; k < T::KEYS; ++k) arguments.evicted_keys[i * T::KEYS + k] = 0;
    }
    return row;
  });
  missing = grid_scan(barrier, arguments.flags, missing).total;
  if (thread_in_grid() == 0) arguments.queue.header->clock = victims.clock;
  if (!missing) return;

  for (i64 begin = 0, end = missing > MANY_MISSING ? SCOUTS : n; begin < n; begin = end, end = n) {
    grid_stride_by_warp(begin, end, [&](i64 i, bool live) {
      if (!live || arguments.where[i] >= NONE) return;
      u64 tag = T::tag_of(batch[i], seed);
      i64 half = (tag >> 1 & 1) * 2 * n;  // Two sets share the keys, which keeps their probes short.
      arguments.where[i] = in_seen(half + note_occurrence<T>(batch, i, tag, arguments.seen + half).entry);
    });
    grid_sync(barrier);
  }
  auto first_of = [&](u32 i) {
    i64 where = arguments.where[i];
    return where < NONE ? n - arguments.seen[in_seen(where)] : NONE;
  };
  const Compaction firsts(barrier, arguments.flags, n, first_of, [](u32 i, i64 first) { return first == i; });
  const u32 distinct = firsts.total, unused = min(i64(distinct), table.rows - count);
  firsts.for_each([](u32 i) { return i; }, [&](u32 i, u32 rank, u32) {
    arguments.positions[rank] = i;
    if (rank < unused) arguments.queue.usage[count + rank] = {victims.clock, 1};
  });

  const u32 evicted = victims.choose(min(i64(distinct - unused), count), arguments.victims);
  if (thread_in_grid() == 0) {
    table.header->count = count + unused;
    if (unused + evicted < distinct) table.header->overflowed = 1;
  }
  spread_over_grid(distinct, [&](i64 rank) {
    i64 i = arguments.positions[rank], row = count + rank;
    if (rank >= unused + evicted) return arguments.set_id(i, NONE);
    if (rank >= unused) {
      row = arguments.victims[rank - unused];
      const typename T::Key* old = table.key_in(row);
      arguments.victims[rank - unused] = Doomed::mark(table.slots, T::tag_of(old, seed), row).packed();
      if (arguments.evicted) {
        arguments.evicted[i] = true;
        for (int k = 0; k < T::KEYS; ++k) arguments.evicted_keys[i * T::KEYS + k] = old[k];
      }
    }
    table.store_key(row, batch[i]);
    arguments.set_id(i, row);
    if (arguments.is_new) arguments.is_new[i] = true;
  });
  grid_sync(barrier);
  if (evicted) {
    spread_over_grid(evicted, [&](i64 rank) { Doomed::unpack(arguments.victims[rank]).close(table.slots); });
    grid_sync(barrier);
  }

  spread_over_grid(unused + evicted, [&](i64 rank) {
    i64 i = arguments.positions[rank];
    add_distinct(table.slots, T::tag_of(batch[i], seed), arguments.where[i]);
  });
  if (missing == distinct) return;
  use_rows(victims, repeats, n, [&](i64 i) {
    i64 first = first_of(i);
    if (first == NONE) return NONE;
    arguments.set_id(i, arguments.where[first]);
    return arguments.where[first];
  });
}

}  // namespace ks::hashing
