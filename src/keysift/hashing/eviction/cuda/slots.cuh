// Removes the slots of given rows, and adds those of distinct keys. A cluster is a run of taken slots. The longest one
// decides how long a short batch takes, so these loops load several slots at once.
//
// Removal is backward-shift deletion, in two phases with a barrier between them. A cluster's first doomed slot wins an
// election in its last slot, and that slot's thread closes all its gaps. Free slots keep the clusters apart. Filters
// may keep bits that they no longer need, until their slot is next free.
#pragma once
#include "hashing/cuda/slots.cuh"
#include "hashing/eviction/tuning.py.cuh"

namespace ks::hashing {

// Rows have 32 bits here. So a payload's lower word is zero only if it is doomed, and its upper word is this one.
constexpr u32 PLAIN_UPPER_WORD = ROW_BITS >> 32;
constexpr int SLOTS_IN_LINE = 4;

__device__ __forceinline__ u32* payload_words(const Slots& slots, i64 slot) {
  return reinterpret_cast<u32*>(&slots.at[slot].payload);
}

// Returns a bit for each free one among N slots.
template <int N> __device__ __forceinline__ u32 free_slots(const Slots& slots, i64 slot, int from) {
  u32 free = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) free |= u32(!payload_words(slots, slots.step(slot, from + k))[1]) << k;
  return free;
}

// Counts the taken slots from this one on. While others add keys, it may count too few.
__device__ __forceinline__ int taken_from(const Slots& slots, i64 slot) {
  int skipped = slot % SLOTS_IN_LINE, length = SLOTS_IN_LINE - skipped;
  if (u32 free = free_slots<SLOTS_IN_LINE>(slots, slot, -skipped) >> skipped) return __ffs(free) - 1;
  if (u32 free = free_slots<SLOTS_IN_LINE>(slots, slot, length)) return length + __ffs(free) - 1;
  for (length += SLOTS_IN_LINE; length < REGION; length += LONG_PROBE)
    if (u32 free = free_slots<LONG_PROBE>(slots, slot, length)) return length + __ffs(free) - 1;
  __trap();  // A region is full, as in `Slots::claim`.
  return 0;
}

// Adds a key that is not in the table, and that no other thread adds.
__device__ __forceinline__ void add_distinct(const Slots& slots, u64 tag, i64 row) {
  const i64 home = slots.home(tag);
  const Slot mine = {slots.stored(tag), payload_of_row(row)};
  for (int probed = 0;; ++probed) {
    probed += taken_from(slots, slots.step(home, probed));
    Slot* slot = slots.at + slots.step(home, probed);
    Slot before = take_slot(slot, mine);
    if (before.tag) continue;
    if (before.payload != mine.payload) slot->payload = mine.payload;
    if (probed > 1) slots.set_filter(home, tag);
    return;
  }
}

struct Doomed {
  i64 slot;
  u32 length;  // The cluster has this many slots from here on.

  __device__ i64 packed() const { return slot * REGION + length; }
  static __device__ Doomed unpack(i64 word) { return {word / REGION, u32(word % REGION)}; }

  // No tag changes in this phase. Measuring the cluster first brings it into the cache for the search.
  static __device__ __forceinline__ Doomed mark(const Slots& slots, u64 tag, i64 row) {
    u32 length = taken_from(slots, slots.home(tag));
    i64 slot = slots.find(tag, [&](u64 payload) { return row_of_payload(payload) == row; }).slot;
    length -= u32(slot - slots.home(tag)) & u32(slots.last_in_region);
    payload_words(slots, slot)[0] = 0;
    red_max(payload_words(slots, slots.step(slot, length - 1)) + 1, length << 16 | PLAIN_UPPER_WORD);
    return {slot, length};
  }

  // Frees the slot `hole` places from this one, and moves back each later entry that would be cut off from its home.
  // Filters stay where they are.
  __device__ __forceinline__ void shift_back(const Slots& slots, int hole) const {
    u64 filter = slots.at[slots.step(slot, hole)].tag & ~slots.tag_bits;
    bool ended = false;
    for (int first = hole + 1; first < length && !ended; first += SLOTS_IN_LINE) {
      Slot entries[SLOTS_IN_LINE];
#pragma unroll
      for (int k = 0; k < SLOTS_IN_LINE; ++k)
        entries[k] = first + k < length ? slots.at[slots.step(slot, first + k)] : Slot{0, 0};
#pragma unroll
      for (int k = 0; k < SLOTS_IN_LINE; ++k) {
        int from_home = u32(slot + first + k - slots.home_in_region(entries[k].tag)) & u32(slots.last_in_region);
        if ((ended |= !entries[k].tag) || from_home < first + k - hole) continue;
        slots.at[slots.step(slot, hole)] = {(entries[k].tag & slots.tag_bits) | filter, entries[k].payload};
        hole = first + k, filter = entries[k].tag & ~slots.tag_bits;
      }
    }
    slots.at[slots.step(slot, hole)] = {0, 0};
  }

  // The winner works from the cluster's end, so that no doomed slot moves. A loser never reads its own length.
  __device__ __forceinline__ void close(const Slots& slots) const {
    u32* election = payload_words(slots, slots.step(slot, length - 1)) + 1;
    if (*election >> 16 != length) return;
    *election = PLAIN_UPPER_WORD;
    for (int last = length - 1; last >= 0; last -= LONG_PROBE) {
      u32 doomed = 0;
#pragma unroll
      for (int k = 0; k < LONG_PROBE; ++k)
        doomed |= u32(!(k <= last ? payload_words(slots, slots.step(slot, last - k))[0] : 1)) << k;
      for (; doomed; doomed &= doomed - 1) shift_back(slots, last - (__ffs(doomed) - 1));
    }
  }
};

}  // namespace ks::hashing
