// A block works on one region of a table in shared memory, with the records that a partition has put in its bin.
#pragma once
#include "hashing/cuda/partition.cuh"

namespace ks::hashing {

// A block of BUILDERS threads takes one region after another. It calls `begin(region)`, then `first(record, live)` with
// whole warps, and after a barrier `second(for_each)` if `first` gave any slot; `for_each` visits those records.
// A long bin goes through those two steps in several turns. Barriers follow `begin` and precede `end(region)`.
template <class R, class Begin, class First, class Second, class End>
__device__ __forceinline__ void for_each_region(const Bins& regions, Begin begin, First first, Second second, End end) {
  constexpr int AHEAD = BUILD_AHEAD;
  for (u32 region = blockIdx.x; region < regions.size; region += gridDim.x) {
    u32 length = regions.length_of(region);
    if (!length) continue;
    R ahead[AHEAD] = {};
    auto load_from = [&](u32 start) {
#pragma unroll
      for (int k = 0; k < AHEAD; ++k)
        if (u32 j = start + k * BUILDERS + threadIdx.x; j < length)
          ahead[k] = regions.as<R>().load(region * regions.room + j);
    };
    load_from(0);
    begin(region);
    __syncthreads();
    for (u32 start = 0; start < length; load_from(start += AHEAD * BUILDERS)) {
      int slots[AHEAD], all = NONE;
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        u32 j = start + k * BUILDERS + threadIdx.x;
        all &= slots[k] = j - lane_index() < length ? first(ahead[k], j < length) : NONE;
      }
      if (!__syncthreads_or(all != NONE)) continue;
      second([&](auto visit) {
#pragma unroll
        for (int k = 0; k < AHEAD; ++k)
          if (slots[k] != NONE) visit(ahead[k], slots[k]);
      });
      __syncthreads();
    }
    end(region);
  }
}

// Calls `visit(slot, k)` for the slots of a region that this thread looks after.
template <class Visit> __device__ __forceinline__ void for_own_slots(Visit visit) {
  static_assert(REGION % BUILDERS == 0);
#pragma unroll
  for (int k = 0; k < REGION / BUILDERS; ++k) visit(k * BUILDERS + threadIdx.x, k);
}

// Holds one region of a table in shared memory.
template <class T> struct Region {
  using Slots = typename T::Slots;
  using Word = Conditional<T::COMPACT, u32, u64>;
  Word tags[REGION], payloads[REGION];
  u32 marks[REGION];

  __device__ __forceinline__ void load(const Slots& slots, i64 region, bool empty, u64 kept, u32 mark) {
    for_own_slots([&](int slot, int) {
      Slot old = empty ? Slot{0, 0} : Slot(slots.at[region * REGION + slot]);
      tags[slot] = old.tag, payloads[slot] = old.payload & kept, marks[slot] = mark;
    });
  }

  // Returns the slot of a tag, or the free one that ends its probe. Nothing may write tags meanwhile.
  __device__ __forceinline__ u32 find(const Slots& slots, u64 tag) const {
    u32 slot = slots.home_in_region(tag);
    while (tags[slot] && (tags[slot] ^ Word(tag)) & Word(slots.tag_bits)) slot = (slot + 1) % REGION;
    return slot;
  }

  // Finds a tag or takes a free slot, as `Slots::claim` does, and the slot is NONE unless `live`. The whole warp calls.
  // It waits here for its unluckiest lane, so the loop is as short as can be. Without the vote, the compiler takes it
  // for a spin lock, and the lanes never meet again.
  __device__ __forceinline__ Claimed claim(const Slots& slots, u64 tag, bool live) {
    const u32 home = slots.home_in_region(tag);
    const Word bits = slots.tag_bits, wanted = tag & bits;
    u32 at = (home - 1) * u32(sizeof(Word));
    Word seen = 1;
#pragma unroll 1
    for (bool busy = live; __any_sync(ALL_LANES, busy);) {
      if (busy) at = (at + u32(sizeof(Word))) % u32(sizeof(tags));
      Word* const slot = reinterpret_cast<Word*>(reinterpret_cast<u8*>(tags) + at);
      if (busy) seen = *static_cast<volatile Word*>(slot);
      if (busy && !seen) seen = atomicCAS(slot, Word(0), wanted);
      busy = busy && seen && (seen & bits) != wanted;
    }
    Claimed claimed = {live ? int(at / sizeof(Word)) : int(NONE), 0, !seen};
    if (!T::COMPACT && claimed.fresh && u32(claimed.slot) / 2 != home / 2)
      atomicOr(reinterpret_cast<u32*>(tags + home + slots.filter_half(tag)) + 1, u32(slots.filter_bit(tag) >> 32));
    return claimed;
  }

  __device__ __forceinline__ void store(const Slots& slots, i64 region) const {
    for_own_slots([&](int slot, int) { slots.at[region * REGION + slot] = {tags[slot], payloads[slot]}; });
  }
};

}  // namespace ks::hashing
