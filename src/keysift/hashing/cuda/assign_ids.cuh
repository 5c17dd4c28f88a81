// Factorization (dictionary encoding): new keys get the next rows, in order of first appearance. An atomic maximum
// elects each key's first position, and a rank scan over those positions gives the rows, whatever the timing.
#pragma once
#include "hashing/cuda/capacity.cuh"

namespace ks::hashing {

// `where` holds a row, NONE, or a number for a key whose row is not settled yet. This function encodes that number,
// and decodes it again.
__device__ __forceinline__ i64 pending(i64 number) { return NONE - 1 - number; }

// A position that took the lead of a new key keeps its slot. Any other keeps the leader that it saw, whose rank then
// gives the row without another random access to the table.
__device__ __forceinline__ i64 leading(i64 slot) { return pending(2 * slot + 1); }
__device__ __forceinline__ i64 following(i64 leader) { return pending(2 * leader); }

// Claims every key's slot. A new key's payload names the provisional row `count + position`, and only ever moves to an
// earlier position. A position's bit in `firsts` flips when it takes the lead and again when it loses it, in either
// order, so the bits left are those of first occurrences, and `links` lead to those. `after_bulk` says here and below
// that the bulk path has done the positions that the mask leaves out, whose first occurrences have nothing in `where`.
template <class T>
__device__ __forceinline__ void claim_rows(const T& table, const Call& call, const typename T::Batch& batch,
                                           const Scratch& scratch, bool after_bulk = false) {
  u32 led = 0;
  for_each_key<false, T>(call, batch, [&](i64 i, bool live, u64 tag) {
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
      Claimed claimed = table.slots.claim(tag, mine, is_key);
      u64 rival = claimed.payload < mine ? atomicMax(&table.slots.at[claimed.slot].payload, mine) : claimed.payload;
      i64 row = row_of_payload(rival);
      leads = rival <= mine;
      if (rival && rival < mine) {
        red_xor(scratch.firsts + (row - call.count) / WARP, 1u << (row - call.count) % WARP);
        scratch.links[row - call.count] = i;
      }
      scratch.where[i] = row < call.count ? row : leads ? leading(claimed.slot) : following(row - call.count);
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

// Follows `claim_rows`. It stores the new keys, and calls `emit(position, row or NONE, is the first of a new key)`.
// Final rows replace the provisional ones slot by slot where many are new, and else by a random access for each.
template <class T, class Emit>
__device__ __forceinline__ void settle_rows(const T& table, const Call& call, const typename T::Batch& batch,
                                            const Scratch& scratch, Emit emit, bool after_bulk = false) {
  i64 n = batch.size;
  if (!scratch.tallies->added) return grid_stride(n, [&](i64 i) { emit(i, scratch.where_at(i, n), false); });
  Ranks ranks(call.barrier, scratch.firsts, n, scratch.ranks);
  if (thread_in_grid() == 0) table.header->count = call.count + ranks.total;
  const bool all_new = ranks.total == n, by_slots = after_bulk || ranks.total > table.slots.size / 8;
  grid_stride(by_slots && !all_new ? table.slots.size + SPARE_SLOTS : 0, [&](i64 slot) {
    if (i64 later = slot + 2 * threads_in_grid(); later < table.slots.size) prefetch(table.slots.at + later);
    u64& payload = table.slots.at[slot].payload;
    const i64 i = row_of_payload(payload) - call.count;
    if (!payload || i < 0) return;
    if (u32 rank = ranks.before(i); rank != i) payload = payload_of_row(call.count + rank);
  });
  grid_stride(n, [&](i64 i) {
    if (i64 next = i + threads_in_grid(); next < n && ranks.has(next)) batch.prefetch_key(next);
    const bool fresh = all_new || ranks.has(i);
    i64 row = fresh && (by_slots || all_new) ? leading(0) : scratch.where_at(i, n);
    if (row < NONE) {
      const i64 number = pending(row);
      u32 first = number % 2 ? i : number / 2;
      while (!all_new && !ranks.has(first)) first = scratch.links[first];
      row = call.count + (all_new ? first : ranks.before(first));
      if (fresh && !by_slots && row != call.count + i) table.slots.at[number / 2].payload = payload_of_row(row);
    }
    if (fresh) table.store_key(row, batch[i]);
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
