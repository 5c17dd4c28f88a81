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
// order, so the bits left are those of first occurrences.
template <class T>
__device__ __forceinline__ void claim_rows(const T& table, const Call& call, const typename T::Batch& batch,
                                           const Scratch& scratch) {
  u32 led = 0;
  after_scouts(call, batch.size, [&](i64 i, bool live) {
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
      Claimed claimed = table.slots.claim(T::tag_of(batch[i], call.seed), mine, is_key);
      u64 rival = claimed.payload < mine ? atomicMax(&table.slots.at[claimed.slot].payload, mine) : claimed.payload;
      i64 row = row_of_payload(rival);
      leads = rival <= mine;
      if (rival && rival < mine) red_xor(scratch.firsts + (row - call.count) / WARP, 1u << (row - call.count) % WARP);
      scratch.where[i] = row < call.count ? row : pending(claimed.slot);
    } else if (live) {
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
                                            const Scratch& scratch) {
  auto commit = [&](i64 slot, i64 i) {
    if (u32 rank = ranks.before(i); rank != i) table.slots.at[slot].payload = payload_of_row(call.count + rank);
  };
  if (ranks.total > table.slots.size / 8) {
    grid_stride(table.slots.size + SPARE_SLOTS, [&](i64 slot) {
      u64 payload = table.slots.at[slot].payload;
      if (payload && row_of_payload(payload) >= call.count) commit(slot, row_of_payload(payload) - call.count);
    });
  } else {
    grid_stride(n, [&](i64 i) {
      if (ranks.has(i)) commit(pending(scratch.where[i]), i);
    });
  }
  call.sync();
}

// Follows `claim_rows`. It stores the new keys, and calls `emit(position, row or NONE, is the first of a new key)`.
template <class T, class Emit>
__device__ __forceinline__ void settle_rows(const T& table, const Call& call, const typename T::Batch& batch,
                                            const Scratch& scratch, Emit emit) {
  i64 n = batch.size;
  if (!scratch.tallies->added) return grid_stride(n, [&](i64 i) { emit(i, scratch.where[i], false); });
  Ranks ranks(call.barrier, scratch.firsts, n, scratch.ranks);
  if (thread_in_grid() == 0) table.header->count = call.count + ranks.total;
  if (ranks.total < n) commit_rows(table, call, n, ranks, scratch);
  grid_stride(n, [&](i64 i) {
    bool fresh = ranks.has(i);
    i64 row = fresh ? call.count + ranks.before(i) : scratch.where[i];
    if (fresh) table.store_key(row, batch[i]);
    if (row < NONE) row = row_of_payload(table.slots.at[pending(row)].payload);
    emit(i, row, fresh);
  });
}

template <class T> struct AssignIdsArguments { KS_FIELDS(hashing, AssignIdsArguments) };

template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    assign_ids(const __grid_constant__ AssignIdsArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& scratch = arguments.scratch;
  Call call = begin_call(table, arguments.batch.size, scratch);
  const auto batch = enforce_capacity(table, call, arguments.batch, scratch);
  claim_rows(table, call, batch, scratch);
  if (!scratch.tallies->added && !arguments.is_new && static_cast<void*>(arguments.ids) == scratch.where) return;
  settle_rows(table, call, batch, scratch, [&](i64 i, i64 row, bool fresh) {
    arguments.ids[i] = row;
    if (arguments.is_new) arguments.is_new[i] = fresh;
  });
}

}  // namespace ks::hashing
