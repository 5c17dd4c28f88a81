// A block works on one region of a table in shared memory, with the records that a partition has put in its bin.
#pragma once
#include "hashing/cuda/partition.cuh"

namespace ks::hashing {

// A block of BUILDERS threads takes one region after another. It calls `begin(region)`, then `first(record)` for each
// record, and after a barrier `second(for_each)` if `first` gave a slot for any; `for_each` visits those records.
// A long bin goes through those two steps in several turns. Barriers follow `begin` and precede `end(region)`.
template <class R, class Begin, class First, class Second, class End>
__device__ __forceinline__ void for_each_region(const Bins& regions, Begin begin, First first, Second second, End end) {
  constexpr int AHEAD = BUILD_AHEAD;
  for (u32 region = blockIdx.x; region < regions.size; region += gridDim.x) {
    u32 length = regions.length_of(region);
    if (!length) continue;
    const R* records = static_cast<const R*>(regions.records) + region * regions.room;
    R ahead[AHEAD] = {};
    auto load_from = [&](u32 start) {
#pragma unroll
      for (int k = 0; k < AHEAD; ++k)
        if (u32 j = start + k * BUILDERS + threadIdx.x; j < length) ahead[k] = records[j];
    };
    load_from(0);
    begin(region);
    __syncthreads();
    for (u32 start = 0; start < length; load_from(start += AHEAD * BUILDERS)) {
      int slots[AHEAD], all = NONE;
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        all &= slots[k] = start + k * BUILDERS + threadIdx.x < length ? first(ahead[k]) : NONE;
        __syncwarp();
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

  // Passes the slots whose low 32 bits show another tag. A warp spends most of its time here, waiting for its unluckiest
  // lane, so the loop is as short as can be.
  __device__ __forceinline__ u32 skip(u32 slot, u32 wanted) const {
    auto low_at = [&](u32 at) { return *reinterpret_cast<const volatile u32*>(reinterpret_cast<const u8*>(tags) + at); };
    u32 at = slot * sizeof(Word);
#pragma unroll 1
    for (u32 low; (low = low_at(at)) && low != wanted;) at = (at + u32(sizeof(Word))) % u32(sizeof(tags));
    return at / sizeof(Word);
  }

  // Finds a tag or takes a free slot, as `Slots::claim` does.
  __device__ __forceinline__ Claimed claim(const Slots& slots, u64 tag) {
    u32 home = slots.home_in_region(tag), slot = home;
    Word wanted = tag & slots.tag_bits, seen;
#pragma unroll 1
    for (;; slot = (slot + 1) % REGION) {
      seen = atomicCAS(tags + (slot = skip(slot, wanted)), Word(0), wanted);
      if (!seen || (seen & Word(slots.tag_bits)) == wanted) break;
    }
    Claimed claimed = {slot, 0, !seen};
    if (!T::COMPACT && claimed.fresh && slot / 2 != home / 2)
      atomicOr(reinterpret_cast<u32*>(tags + home + slots.filter_half(tag)) + 1, u32(slots.filter_bit(tag) >> 32));
    return claimed;
  }

  __device__ __forceinline__ void store(const Slots& slots, i64 region) const {
    for_own_slots([&](int slot, int) { slots.at[region * REGION + slot] = {tags[slot], payloads[slot]}; });
  }
};

}  // namespace ks::hashing
