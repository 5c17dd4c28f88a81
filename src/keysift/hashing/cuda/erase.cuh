// Backward-shift deletion, which leaves no tombstones in the slots and no gaps in the rows. An exchange of marks dooms
// each entry once. Then one thread owns each cluster that has a doomed slot, and free slots keep the clusters apart.
#pragma once
#include "hashing/cuda/cooperative.cuh"

namespace ks::hashing {

// A cluster is a run of taken slots. Returns its start for its first doomed slot, and NONE for the others.
template <class Doomed> __device__ __forceinline__ i64 cluster_led_by(const Slots& slots, i64 slot, Doomed doomed) {
  for (int probed = 0; probed < REGION && slot < slots.size; ++probed) {
    i64 before = slots.step(slot, -1);
    if (!slots.at[before].tag) break;
    if (doomed(before)) return NONE;
    slot = before;
  }
  return slot;
}

// Places a cluster anew, filters included. Entries only move back, and the free slots on either side stay free.
template <class Doomed> __device__ __forceinline__ void close_cluster(const Slots& slots, i64 slot, Doomed doomed) {
  for (int probed = 0; probed < REGION && slots.at[slot].tag; ++probed, slot = slots.step(slot, 1)) {
    Slot entry = slots.at[slot];
    bool stays = !doomed(slot);
    slots.at[slot] = {0, 0};
    if (!stays) continue;
    i64 home = (slot & ~slots.last_in_region) + slots.home_in_region(entry.tag), free = home;
    while (slots.at[free].tag) free = slots.step(free, 1);
    slots.at[free] = {entry.tag & slots.tag_bits, entry.payload};
    if (free / 2 != home / 2) slots.at[home + slots.filter_half(entry.tag)].tag |= slots.filter_bit(entry.tag);
  }
}

// Moves the surviving rows past the new count into the holes below it; there are as many of each. A mover finds its
// slot by its row, which no other slot names before or after.
template <class T>
__device__ __forceinline__ void fill_holes(const T& table, const Call& call, i64 count, const i64* holes, u64* filled) {
  grid_stride(call.count - count, [&](i64 past) {
    i64 row = count + past;
    typename T::Value* value = table.value_in(row);
    if (*table.mark_of(row) <= call.clock) {
      i64 hole = holes[atomicAdd(filled, 1ull)];
      Found entry = table.slots.find(T::tag_of(table.key_in(row), call.seed),
                                     [&](u64 payload) { return row_of_payload(payload) == row; });
      table.slots.at[entry.slot].payload = payload_of_row(hole);
      table.store_key(hole, table.key_in(row));
      for (int k = 0; k < T::VALUES; ++k) table.value_in(hole)[k] = value[k];
    }
    for (int k = 0; k < T::VALUES; ++k) value[k] = 0;
  });
}

template <class T> struct EraseArguments { KS_FIELDS(hashing, EraseArguments) };

// `where` first holds the slot of each key at one of its positions, and then the start of each cluster to close.
template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) erase(const __grid_constant__ EraseArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& batch = arguments.batch;
  const auto& scratch = arguments.scratch;
  i64* holes = arguments.holes;
  Call call = begin_call(table, batch.size, scratch);
  u32 doom = call.clock + 1, erased = 0;
  auto cell_at = [&](i64 slot) { return table.cell_of(slot, table.slots.at[slot].payload); };
  auto doomed = [&](i64 slot) { return *table.mark_of(cell_at(slot)) == doom; };

  after_scouts(call, batch.size, [&](i64 i, bool live) {
    if (!live) return;
    i64 slot = batch.has(i) ? table.find(batch[i], T::tag_of(batch[i], call.seed)).slot : NONE;
    if (slot != NONE && (doomed(slot) || atomicExch(table.mark_of(cell_at(slot)), doom) == doom)) slot = NONE;
    scratch.where[i] = slot;
    erased += slot != NONE;
  });
  add_block_sum(&scratch.tallies->erased, erased);
  call.sync();
  i64 count = call.count - scratch.tallies->erased;
  if (count == call.count) return;
  if (thread_in_grid() == 0) table.header->count = count;

  grid_stride(batch.size, [&](i64 i) {
    i64 slot = scratch.where[i];
    if (slot == NONE) return;
    if (T::IN_ROWS && cell_at(slot) < count) holes[atomicAdd(&scratch.tallies->holes, 1ull)] = cell_at(slot);
    scratch.where[i] = cluster_led_by(table.slots, slot, doomed);
  });
  call.sync();
  grid_stride(batch.size, [&](i64 i) {
    if (scratch.where[i] != NONE) close_cluster(table.slots, scratch.where[i], doomed);
  });
  if constexpr (T::IN_ROWS) {
    call.sync();
    fill_holes(table, call, count, holes, &scratch.tallies->filled);
  }
}

}  // namespace ks::hashing
