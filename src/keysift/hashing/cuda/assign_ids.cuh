// Factorization (dictionary encoding): new keys get the next rows, in order of first appearance. An atomic maximum
// elects each key's first position, and a rank scan over those positions gives the rows, whatever the timing.
#pragma once
#include "hashing/cuda/capacity.cuh"

namespace ks::hashing {

// `where` holds a row, NONE, or the slot of a key whose row is not settled yet. This function encodes that slot,
// and decodes it again.
__device__ __forceinline__ i64 pending(i64 slot) { return NONE - 1 - slot; }

// Claims every key's slot. A new key's payload names the provisional row `count + position`, and only ever moves to an
// earlier position. A position's bit in `firsts` flips when it takes the lead and again when it loses it, in either
// order, so the bits left are those of first occurrences. `after_bulk` says here and below that the bulk path has done
// the positions that the mask leaves out, and that its first occurrences have nothing in `where`.
template <class T>
__device__ __forceinline__ void claim_rows(const T& table, const Call& call, const typename T::Batch& batch,
                                           const Scratch& scratch, bool after_bulk = false) {
  u32 led = 0;
  for_each_key<false>(table, call, batch, [&](i64 i, bool live, u64 tag, Slot seen) {
    bool leads = false;
    if (live && batch.has(i)) {
      u64 mine = payload_of_row(call.count + i);
      // The first payload, not the tag, says which wide key a slot is for.
      auto is_key = [&](i64 slot, u64& payload) {
        if (!T::WIDE) return true;
        if (!payload) payload = atomicCAS(&table.slots.at[slot].payload, 0ull, mine);
        if (!payload) payload = mine;
        i64 row = row_of_payload(payload);
        return payload == mine || T::same_key(batch[i], row < call.count ? table.key_in(row) : batch[row - call.count]);
      };
      Claimed claimed = table.slots.claim(tag, mine, is_key, seen);
      u64 rival = claimed.payload < mine ? atomicMax(&table.slots.at[claimed.slot].payload, mine) : claimed.payload;
      i64 row = row_of_payload(rival);
      leads = rival <= mine;
      if (rival && rival < mine) red_xor(scratch.firsts + (row - call.count) / WARP, 1u << (row - call.count) % WARP);
      scratch.where[i] = row < call.count ? row : pending(claimed.slot);
    } else if (live && !after_bulk) {
      scratch.where[i] = NONE;
    }
    u32 word = __ballot_sync(ALL_LANES, leads);
    if (word && lane_index() == 0) red_xor(scratch.firsts + i / WARP, word);
    led += leads;
  });
  add_block_sum(&scratch.tallies->added, led);
  call.sync();
}

// Replaces provisional rows by final ones: slot by slot where many are new, else by a random access for each.
template <class T>
__device__ __forceinline__ void commit_rows(const T& table, const Call& call, i64 n, const Ranks& ranks,
                                            const Scratch& scratch, bool after_bulk) {
  auto commit = [&](i64 slot, i64 i) {
    if (u32 rank = ranks.before(i); rank != i) table.slots.at[slot].payload = payload_of_row(call.count + rank);
  };
  if (after_bulk || ranks.total > table.slots.size / 8) {
    grid_stride(table.slots.size + SPARE_SLOTS, [&](i64 slot) {
      u64 payload = table.slots.at[slot].payload;
      if (payload && row_of_payload(payload) >= call.count) commit(slot, row_of_payload(payload) - call.count);
    });
  } else {
    auto slot_of = [&](u32 i, bool fresh) { return fresh ? pending(scratch.where[i]) : NONE; };
    auto visit = [&](u32 i, bool live, bool fresh, i64 slot) {
      if (live && fresh) commit(slot, i);
    };
    grid_stride_ahead<SETTLE_AHEAD>(0u, u32(n), [&](u32 i) { return ranks.has(i); }, slot_of, visit);
  }
  call.sync();
}

// Follows `claim_rows`. It stores the new keys, and calls `emit(position, row or NONE, is the first of a new key)`.
template <class T, class Emit>
__device__ __forceinline__ void settle_rows(const T& table, const Call& call, const typename T::Batch& batch,
                                            const Scratch& scratch, Emit emit, bool after_bulk = false) {
  i64 n = batch.size;
  if (!scratch.tallies->added) return grid_stride(n, [&](i64 i) { emit(i, scratch.where[i], false); });
  Ranks ranks(call.barrier, scratch.firsts, n, scratch.ranks);
  if (thread_in_grid() == 0) table.header->count = call.count + ranks.total;
  if (ranks.total < n) commit_rows(table, call, n, ranks, scratch, after_bulk);
  auto where_of = [&](u32 i) {
    if (ranks.has(i)) batch.prefetch_key(i);
    return ranks.has(i) ? NONE : scratch.where[i];
  };
  auto row_of = [&](u32, i64 where) { return where < NONE ? row_of_payload(table.slots.at[pending(where)].payload) : where; };
  grid_stride_ahead<SETTLE_AHEAD>(0u, u32(n), where_of, row_of, [&](u32 i, bool live, i64, i64 row) {
    if (!live) return;
    bool fresh = ranks.has(i);
    if (fresh) table.store_key(row = call.count + ranks.before(i), batch[i]);
    emit(i, row, fresh);
  });
}

template <class T>
__device__ __forceinline__ void write_ids(const T& table, const Call& call, const typename T::Batch& batch,
                                          const Scratch& scratch, typename T::Value* ids, u8* is_new, bool after_bulk) {
  if (!scratch.tallies->added && !is_new && static_cast<void*>(ids) == scratch.where) return;
  auto emit = [&](i64 i, i64 row, bool fresh) {
    ids[i] = row;
    if (is_new) is_new[i] = fresh;
  };
  settle_rows(table, call, batch, scratch, emit, after_bulk);
}

template <class T> struct AssignIdsArguments { KS_FIELDS(hashing, AssignIdsArguments) };

template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    assign_ids(const __grid_constant__ AssignIdsArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& scratch = arguments.scratch;
  Call call = begin_call(table, arguments.batch, scratch);
  const auto batch = enforce_capacity(table, call, arguments.batch, scratch);
  claim_rows(table, call, batch, scratch);
  write_ids(table, call, batch, scratch, arguments.ids, arguments.is_new, false);
}

}  // namespace ks::hashing
