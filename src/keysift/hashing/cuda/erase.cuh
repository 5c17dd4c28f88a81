// Backward-shift deletion, which leaves no tombstones in the slots and no gaps in the rows. An exchange of marks dooms
// each entry once. Then one thread owns each cluster that has a doomed slot, and free slots keep the clusters apart.
#pragma once
#include "hashing/cuda/cooperative.cuh"

namespace ks::hashing {

// Calls `visit(slot, entry, doomed)` for the taken slots from `slot` on, in steps of `by`, until it returns false. It
// loads several slots at once, and no load waits for what `visit` stores behind it.
template <class Slots, class Doomed, class Visit>
__device__ __forceinline__ void walk_cluster(const Slots& slots, i64 slot, int by, Doomed doomed, Visit visit) {
  for (;; slot = slots.step(slot, WALK_AHEAD * by)) {
    Slot entries[WALK_AHEAD];
    u32 taken = 0, dooms = 0;
#pragma unroll
    for (int k = 0; k < WALK_AHEAD; ++k)
      entries[k] = slots.at[min(slots.step(slot, k * by), slots.size + SPARE_SLOTS - 1)];
#pragma unroll
    for (int k = 0; k < WALK_AHEAD; ++k) {
      taken += taken == k && entries[k].tag;
      if (k < taken) dooms |= doomed(slots.step(slot, k * by)) << k;
    }
#pragma unroll
    for (int k = 0; k < WALK_AHEAD; ++k)
      if (k == taken || !visit(slots.step(slot, k * by), entries[k], dooms >> k & 1)) return;
  }
}

// A cluster is a run of taken slots. Returns a doomed slot if it is the first in its cluster, and otherwise NONE.
template <class Slots, class Doomed>
__device__ __forceinline__ i64 cluster_led_by(const Slots& slots, i64 slot, Doomed doomed) {
  bool leads = true;
  auto survives = [&](i64, Slot, bool goes) { return leads = !goes; };
  if (slot < slots.size) walk_cluster(slots, slots.step(slot, -1), -1, doomed, survives);
  return leads ? slot : NONE;
}

// Closes the gaps of a cluster from its first doomed slot on. Entries only move back, so the free slots on either side
// stay free. A slot that is emptied loses its bits of the filter, which the entries after it set again.
template <class Slots, class Doomed>
__device__ __forceinline__ void close_cluster(const Slots& slots, i64 first, Doomed doomed) {
  u64 holes = 0;  // Bit d says that the slot d steps back is free.
  walk_cluster(slots, first, 1, doomed, [&](i64 slot, Slot entry, bool goes) {
    i64 home = (slot & ~slots.last_in_region) + slots.home_in_region(entry.tag), to = NONE;
    if (!goes) {
      int back = u32(slot - home) & u32(slots.last_in_region);
      while (back >= 64 && slots.at[slots.step(slot, -back)].tag) --back;
      if (back < 64) back = bit_length((holes & ((2ull << back) - 1)) | 1) - 1, holes &= ~(1ull << back);
      to = slots.step(slot, -back);
      if (back) slots.at[to] = {entry.tag & slots.tag_bits, entry.payload};
      if (to / 2 != home / 2) slots.set_filter(home, entry.tag);
    }
    if (to != slot) slots.at[slot] = {0, 0};
    holes = (holes | (to != slot)) << 1;
    return true;
  });
}

// Moves the surviving rows past the new count into the holes below it; there are as many of each. A mover finds its
// slot by its row, which no other slot names before or after.
template <class T>
__device__ __forceinline__ void fill_holes(const T& table, const Call& call, i64 count, const i64* holes, u64* filled) {
  constexpr int AHEAD = T::VALUES < MOVE_AHEAD ? 1 : MOVE_AHEAD;
  grid_stride_by_warp(count, call.count, [&](i64 row, bool live) {
    i64 hole = NONE;
    if (live && *table.mark_of(row) <= call.clock) {
      hole = holes[atomicAdd(filled, 1ull)];
      Found entry = table.slots.find(T::tag_of(table.key_in(row), call.seed),
                                     [&](u64 payload) { return row_of_payload(payload) == row; });
      table.slots.at[entry.slot].payload = payload_of_row(hole);
      table.store_key(hole, table.key_in(row));
    }
    // The warp moves the values of its rows together.
    typename T::Value* values = table.value_in(row - lane_index());
    const i64 length = min(call.count - (row - lane_index()), i64(WARP)) * T::VALUES;
    for (i64 first = lane_index(); first - lane_index() < length; first += AHEAD * WARP) {
      typename T::Value held[AHEAD];
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) held[k] = first + k * WARP < length ? values[first + k * WARP] : 0;
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        i64 element = first + k * WARP, target = __shfl_sync(ALL_LANES, hole, int(element / T::VALUES % WARP));
        if (element >= length) continue;
        if (target != NONE) table.value_in(target)[element % T::VALUES] = held[k];
        values[element] = 0;
      }
    }
  });
}

// `where` first holds the slot that each position has doomed, and then only those that are the first of a cluster.
template <class T>
__device__ __forceinline__ void erase_directly(const T& table, const Call& call, const typename T::Batch& batch,
                                               const Scratch& scratch) {
  i64* holes = reinterpret_cast<i64*>(scratch.seen);
  u32 doom = call.clock + 1, erased = 0;
  auto cell_at = [&](i64 slot) { return table.cell_of(slot, table.slots.at[slot].payload); };
  auto doomed = [&](i64 slot) {
    return T::COMPACT ? table.slots.at[slot].tag >= CompactSlot::BORROWED : *table.mark_of(cell_at(slot)) == doom;
  };
  auto dooms = [&](i64 slot) {
    if constexpr (T::COMPACT) return atomicOr(&table.slots.at[slot].tag, CompactSlot::BORROWED) < CompactSlot::BORROWED;
    else return atomicExch(table.mark_of(cell_at(slot)), doom) != doom;
  };

  for_each_key<false, T>(call, batch, [&](i64 i, bool live, u64 tag) {
    if (!live) return;
    i64 slot = batch.has(i) ? table.find(batch[i], tag).slot : NONE;
    scratch.where[i] = NONE;
    if (slot == NONE || doomed(slot)) return;
    if (batch.size <= threads_in_grid()) {
      for (int by = -ERASE_AHEAD; by <= ERASE_AHEAD; by += 4) prefetch(table.slots.at + table.slots.step(slot, by));
    }
    if (dooms(slot)) scratch.where[i] = slot, ++erased;
  });
  add_block_sum(&scratch.tallies->erased, erased);
  call.sync();
  i64 count = call.count - scratch.tallies->erased;
  if (count == call.count) return;
  if (thread_in_grid() == 0) table.header->count = count;

  grid_stride(batch.size, [&](i64 i) {
    i64 slot = scratch.where_at(i, batch.size);
    if (slot == NONE) return;
    if (T::IN_ROWS && cell_at(slot) < count) holes[atomicAdd(&scratch.tallies->holes, 1ull)] = cell_at(slot);
    scratch.where[i] = cluster_led_by(table.slots, slot, doomed);
  });
  call.sync();
  grid_stride(batch.size, [&](i64 i) {
    if (i64 slot = scratch.where_at(i, batch.size); slot != NONE) close_cluster(table.slots, slot, doomed);
  });
  if constexpr (T::IN_ROWS) {
    call.sync();
    fill_holes(table, call, count, holes, &scratch.tallies->filled);
  }
}

template <class T> struct EraseArguments { KS_FIELDS(hashing, EraseArguments) };

template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) erase(const __grid_constant__ EraseArguments<T> arguments) {
  Call call = begin_call(arguments.table, arguments.batch, arguments.scratch);
  erase_directly(arguments.table, call, arguments.batch, arguments.scratch);
}

}  // namespace ks::hashing
