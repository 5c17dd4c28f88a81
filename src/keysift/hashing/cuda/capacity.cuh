// Exact overflow: a fixed table accepts the first new keys of a batch that fit. A scratch hash set finds the first
// occurrence of each missing key, and a rank scan over those occurrences says which come within the room that is left.
#pragma once
#include "hashing/cuda/cooperative.cuh"

namespace ks::hashing {

struct Noted {
  i64 entry;
  bool fresh;  // It is true if this thread took the entry.
};

// Finds the entry of `seen` for the key at position `i`. An entry holds `n - position` of its key's first occurrence
// so far: once it is not zero, only positions with that same key replace it.
template <class T>
__device__ __forceinline__ Noted note_occurrence(const typename T::Batch& batch, i64 i, u64 tag, u32* seen) {
  i64 n = batch.size;
  u32 mine = n - i;
  for (i64 entry = __umul64hi(tag, 2 * n);; entry = entry + 1 == 2 * n ? 0 : entry + 1) {
    u32 other = load_cached(seen + entry);
    if (!other) other = atomicCAS(seen + entry, 0u, mine);
    if (!other) return {entry, true};
    if (T::same_key(batch[i], batch[n - other])) {
      if (other < mine) atomicMax(seen + entry, mine);
      return {entry, false};
    }
  }
}

// Says whether the keys that the table lacks are seen to number at most `room`, which must be under half the batch. It
// takes one pass, over a set of tags that is no larger than the room calls for. A crowded set makes it say no.
template <class T>
__device__ __forceinline__ bool surely_fits(const T& table, const Call& call, const typename T::Batch& batch,
                                            const Scratch& scratch, i64 room) {
  constexpr int MAX_PROBES = 128;
  u64* const tags = reinterpret_cast<u64*>(scratch.seen);
  const u32 size = min(batch.size, 4 * room);
  grid_stride(size, [&](i64 entry) { tags[entry] = 0; });
  call.sync();
  u32 distinct = 0;
  bool is_crowded = false;
  for_each_key<false, T>(call, batch, [&](i64 i, bool live, u64 tag) {
    if (!live || is_crowded || !batch.has(i) || (call.count && table.find(batch[i], tag).slot != NONE)) return;
    u32 entry = __umulhi(u32(tag >> 32), size);
#pragma unroll 1
    for (int probed = 0; probed < MAX_PROBES; ++probed, entry = entry + 1 == size ? 0 : entry + 1) {
      u64 other = load_cached(tags + entry);
      if (!other) other = atomicCAS(tags + entry, 0ull, tag);
      distinct += !other;  // A tag of zero counts each time, which only loosens the bound.
      if (!other || other == tag) return;
    }
    is_crowded = true;
  });
  if (__syncthreads_or(is_crowded) && threadIdx.x == 0) atomicAdd(&scratch.tallies->bound, u64(batch.size));
  add_block_sum(&scratch.tallies->bound, distinct);
  call.sync();
  return i64(scratch.tallies->bound) <= room;
}

// Returns the batch with the new keys that do not fit masked out. It writes nothing to the table but `overflowed`.
template <class T>
__device__ __forceinline__ typename T::Batch enforce_capacity(const T& table, const Call& call, typename T::Batch batch,
                                                              const Scratch& scratch) {
  i64 n = batch.size, room = table.rows - call.count;
  if (!scratch.accepted || n <= room) return batch;
  if constexpr (constexpr int KEY_BITS = 8 * sizeof(typename T::Key) * T::KEYS; KEY_BITS < 32) {
    if (table.rows >= 1 << KEY_BITS) return batch;
  }
  if constexpr (!T::WIDE) {
    if (room > 0 && n > 2 * table.rows && surely_fits(table, call, batch, scratch, room)) return batch;
  }

  u32 missing = 0;
  grid_stride(n, [&](i64 i) {
    bool present = call.count && batch.has(i) && table.find(batch[i], T::tag_of(batch[i], call.seed)).slot != NONE;
    scratch.accepted[i] = present;
    missing += batch.has(i) && !present;
  });
  add_block_sum(&scratch.tallies->missing, missing);
  call.sync();
  if (i64(scratch.tallies->missing) <= room) return batch;

  if (room > 0) {
    auto waits = [&](i64 i) { return batch.has(i) && !scratch.accepted[i]; };
    auto first_of = [&](i64 i) { return n - scratch.seen[scratch.where[i]]; };
    grid_stride(2 * n, [&](i64 entry) { scratch.seen[entry] = 0; });
    call.sync();
    u32 distinct = 0;
    for_each_key<false, T>(call, batch, [&](i64 i, bool live, u64 tag) {
      if (!live || !waits(i)) return;
      const Noted noted = note_occurrence<T>(batch, i, tag, scratch.seen);
      scratch.where[i] = noted.entry, distinct += noted.fresh;
    });
    add_block_sum(&scratch.tallies->distinct, distinct);
    call.sync();
    if (i64(scratch.tallies->distinct) <= room) return batch;
    grid_stride_by_warp(0, n, [&](i64 i, bool live) {
      u32 word = __ballot_sync(ALL_LANES, live && waits(i) && first_of(i) == i);
      if (lane_index() == 0) scratch.firsts[i / WARP] = word;
    });
    call.sync();
    Ranks ranks(call.barrier, scratch.firsts, n, scratch.ranks);
    grid_stride(n, [&](i64 i) {
      if (waits(i)) scratch.accepted[i] = ranks.before(first_of(i)) < room;
    });
    call.sync();
    if constexpr (T::IN_ROWS) {
      grid_stride(ceil_div<i64>(n, WARP), [&](i64 word) { scratch.firsts[word] = 0; });
      call.sync();
    }
  }
  if (thread_in_grid() == 0) table.header->overflowed = 1;
  return {batch.keys, scratch.accepted, n};
}

}  // namespace ks::hashing
