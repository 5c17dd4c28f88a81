// The first phase of every insert into a map: each position finds or makes the cell of its key.
#pragma once
#include "hashing/cuda/assign_ids.cuh"
#include "hashing/cuda/sums.cuh"

namespace ks::hashing {

// Finds or makes the cell of every key, and calls `emit(position, cell or NONE, fresh)`, where `fresh` holds at one
// position of each new key. In a table without rows, the slot of a new key gets the payload `first(position)`, and
// nobody else may write to it before the next barrier. No barrier follows.
template <bool BACKWARDS, class T, class First, class Emit>
__device__ __forceinline__ void claim_cells(const T& table, const Call& call, const typename T::Batch& batch,
                                            const Scratch& scratch, First first, Emit emit) {
  if constexpr (T::IN_ROWS) {
    claim_rows(table, call, batch, scratch);
    settle_rows(table, call, batch, scratch, emit);
  } else {
    u32 added = 0;
    for_each_key<BACKWARDS, T>(call, batch, [&](i64 i, bool live, u64 tag) {
      if (!live) return;
      u64 payload = first(i);
      Claimed claimed = {NONE, 0, false};
      if (batch.has(i)) claimed = table.slots.claim(tag, payload);
      if (!T::COMPACT && claimed.fresh && claimed.payload != payload) table.slots.at[claimed.slot].payload = payload;
      added += claimed.fresh;
      emit(i, claimed.slot, claimed.fresh);
    });
    add_block_sum(&table.header->count, added);
  }
}

// This form leaves new cells zero, so `emit` may write to them at once.
template <class T, class Emit>
__device__ __forceinline__ void claim_cells(const T& table, const Call& call, const typename T::Batch& batch,
                                            const Scratch& scratch, Emit emit) {
  claim_cells<false>(table, call, batch, scratch, [](i64) { return 0ull; }, emit);
}

// A mark above the call's clock says that this call wrote the cell, and for which position. The highest wins.
template <Reduce REDUCE> __device__ __forceinline__ u32 mark_for(const Call& call, i64 i, i64 n) {
  return call.clock + 1 + u32(REDUCE == LAST ? i + 1 : n - i);
}

}  // namespace ks::hashing
