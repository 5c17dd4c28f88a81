// Open addressing with linear probing, in buckets of 32 bytes. geometry.py describes the layout.
//
// Invariant: a tag stands in the first slot that was free at or after its home, wrapping within its region. So no
// free slot lies between a tag and its home, and a probe ends at the first free slot. If a tag stands outside its home
// bucket, its bit in that bucket's filter is set.
#pragma once
#include "cuda/include/atomics.cuh"
#include "hashing/cuda/arguments.py.cuh"
#include "hashing/geometry.py.cuh"
#include "hashing/tuning.py.cuh"

namespace ks::hashing {

constexpr i64 NONE = -1;

struct alignas(16) Slot {
  u64 tag;  // Both words are zero while the slot is free.
  u64 payload;
};
static_assert(sizeof(Slot) == SLOT_BYTES);
static_assert(REGION == 1 << 10 && LOW_TAG_BITS == (1ull << 60) - 1, "`Slots` picks the bits of a tag by number");

// The top two bits of a compact slot are its state, which is TAKEN between calls unless the slot is free.
struct alignas(8) CompactSlot {
  static constexpr u32 TAKEN = 1u << 30, CHANGED = 2u << 30, BORROWED = 3u << 30;
  u32 payload, tag;

  CompactSlot() = default;
  __device__ CompactSlot(u64 tag, u64 payload) : payload(payload), tag(tag) {}
  __device__ operator Slot() const { return {tag, payload}; }

  // A whole tag has the 32 bits of the hash on top, to choose the region, and the form in which they are stored below.
  static __device__ u64 tag_of_hash(u32 hash) { return u64(hash) << 32 | (hash & ~BORROWED) | TAKEN; }
};
static_assert(COMPACT_TAG_BITS == (~CompactSlot::BORROWED | CompactSlot::TAKEN) && COMPACT_REGIONS == 4);

// A payload names a row by its complement, so that it is never zero and `atomicMax` keeps the earliest row.
__device__ __forceinline__ u64 payload_of_row(i64 row) { return ROW_BITS - row; }
__device__ __forceinline__ i64 row_of_payload(u64 payload) { return ~payload & ROW_BITS; }

// Works like `load_cached`, so the slot may be stale. Writers decide by atomics alone.
__device__ __forceinline__ Slot load_slot(const Slot* slot) {
#ifdef __CUDA_ARCH__
  Slot loaded;
  asm volatile("ld.global.v2.u64 {%0, %1}, [%2];" : "=l"(loaded.tag), "=l"(loaded.payload) : "l"(slot) : "memory");
  return loaded;
#else
  return {load_cached(&slot->tag), load_cached(&slot->payload)};
#endif
}

// Takes a free slot for `wanted.tag`. Returns the tag that was there before, and a payload that the slot has held
// since. From sm_90 on, the winner's payload goes in with its tag.
__device__ __forceinline__ Slot take_slot(Slot* slot, Slot wanted) {
#if __CUDA_ARCH__ >= 900
  Slot before;
  asm volatile(
      "{ .reg .b128 old, expected, desired;\n"
      "mov.b128 expected, {%5, %5}; mov.b128 desired, {%2, %3};\n"
      "atom.global.relaxed.gpu.cas.b128 old, [%4], expected, desired;\n"
      "mov.b128 {%0, %1}, old; }"
      : "=l"(before.tag), "=l"(before.payload)
      : "l"(wanted.tag), "l"(wanted.payload), "l"(slot), "l"(0ull)
      : "memory");
  return {before.tag, before.tag ? before.payload : wanted.payload};
#else
  return {atomicCAS(&slot->tag, 0ull, wanted.tag), 0};
#endif
}

// For a compact slot, these two give its whole word as the payload, so that the caller sees its state.
__device__ __forceinline__ Slot load_slot(const CompactSlot* slot) {
  u64 word = load_cached(reinterpret_cast<const u64*>(slot));
  return {word >> 32, word};
}

__device__ __forceinline__ Slot take_slot(CompactSlot* slot, Slot wanted) {
  u64 word = wanted.tag << 32 | wanted.payload, before = atomicCAS(reinterpret_cast<u64*>(slot), 0ull, word);
  return {before >> 32, before ? before : word};
}

struct Found {
  i64 slot;  // It is NONE if the key is absent.
  u64 payload;
};

struct Claimed {
  i64 slot;
  u64 payload;  // The slot has held this payload, which may have risen since.
  bool fresh;   // It is true if this thread took the slot.
};

template <bool COMPACT> struct SlotsOf {
  using Stored = Conditional<COMPACT, CompactSlot, Slot>;
  static constexpr u32 BUCKET = 32 / sizeof(Stored);
  KS_FIELDS(hashing, Slots)

  static __device__ bool is_spare(u64 tag) { return !COMPACT && !(tag & LOW_TAG_BITS); }
  __device__ u64 stored(u64 tag) const { return is_spare(tag) ? 1 : tag & tag_bits; }
  __device__ u32 region_of(u64 tag) const { return __umulhi(u32(tag >> 32), u32(regions)); }
  __device__ u32 home_in_region(u64 tag) const { return u32(tag) & u32(last_in_region) & -BUCKET; }
  __device__ i64 step(i64 slot, int by) const { return slot ^ ((u32(slot) ^ u32(slot + by)) & u32(last_in_region)); }
  static __device__ int filter_half(u64 tag) { return tag >> 10 & 1; }
  __device__ u64 filter_bit(u64 tag) const { return COMPACT ? 0 : 1ull << (60 + (tag >> 11 & 3)) & ~tag_bits; }

  __device__ void set_filter(i64 home, u64 tag) const {
    if (u32 bit = filter_bit(tag) >> 32) red_or(reinterpret_cast<u32*>(&at[home + filter_half(tag)].tag) + 1, bit);
  }

  __device__ i64 home(u64 tag) const {
    return is_spare(tag) ? size + 2 * (tag >> 60) : i64(region_of(tag)) * REGION + home_in_region(tag);
  }

  // Restores a stored tag's top bits. A region whose slots drop them spans at most a sixteenth of all tags.
  __device__ u64 whole_tag(u32 region, u64 word) const {
    if constexpr (COMPACT) {
      u32 hash = 4 * region / u32(regions) << 30 | (u32(word) & ~CompactSlot::BORROWED);
      return CompactSlot::tag_of_hash(region_of(u64(hash) << 32) == region ? hash : hash + (1u << 30));
    }
    u64 tag = (u64(16 * region / u32(regions)) << 60 & ~tag_bits) | (word & tag_bits);
    return region_of(tag) == region ? tag : tag + (1ull << 60);
  }

  // Returns the bucket to probe after `probed` others. Memory is fetched 64 bytes at a time, so a frozen table, which
  // need not close gaps, tries both buckets of such a line before the next line.
  template <bool FROZEN> __device__ i64 next_bucket(i64 slot, int probed) const {
    return !FROZEN ? step(slot, BUCKET) : probed % 2 == 0 ? slot ^ BUCKET : step(slot ^ BUCKET, 2 * BUCKET);
  }

  // Nothing may write tags meanwhile. `is_key(payload)` tells apart keys that share a tag.
  template <bool FROZEN = false, class IsKey> __device__ __forceinline__ Found find(u64 tag, IsKey is_key) const {
    i64 slot = home(tag);
    u64 wanted = stored(tag), bit = filter_bit(tag);
    for (int probed = 0; probed < REGION / BUCKET; slot = next_bucket<FROZEN>(slot, probed++), bit = 0) {
      if constexpr (COMPACT) {
        auto bucket = *reinterpret_cast<const Pack<u32, 2 * BUCKET>*>(at + slot);
        Found found = {NONE, 0};
#pragma unroll
        for (u32 k = 0; k < BUCKET; ++k)
          if ((bucket.at[2 * k + 1] & COMPACT_TAG_BITS) == u32(wanted)) found = {slot + k, bucket.at[2 * k]};
        if (found.slot != NONE || !bucket.at[2 * BUCKET - 1]) return found;
      } else {
        Slot first = at[slot], second = at[slot + 1];
        if ((first.tag & tag_bits) == wanted && is_key(first.payload)) return {slot, first.payload};
        if ((second.tag & tag_bits) == wanted && is_key(second.payload)) return {slot + 1, second.payload};
        if (!second.tag || bit & ~(filter_half(tag) ? second : first).tag) break;
      }
    }
    return {NONE, 0};
  }

  // Finds a key's slot or takes a free one, offering it `payload`. Tags only ever go from zero to their final value
  // meanwhile, so all threads with one key pass the same slots and stop at the same one.
  // `is_key(slot, payload)` may bring the payload up to date.
  template <class IsKey> __device__ __forceinline__ Claimed claim(u64 tag, u64 payload, IsKey is_key) const {
    const i64 start = home(tag);
    const u64 wanted = stored(tag);
    Slot seen = load_slot(at + start);
    u32 probed = 0;
    auto advance = [&](u32 by) {
      // A region is never full: at the highest load that geometry.py allows, the odds are below 2^-130.
      if ((probed += by) >= REGION) __trap();
      seen = load_slot(at + step(start, probed));
    };
#pragma unroll 1
    for (;; advance(1)) {
#pragma unroll 1
      while (seen.tag && (seen.tag & tag_bits) != wanted)
        advance(probed < BUCKET - 1 ? 1 : steps_to_try(step(start, probed), wanted));
      const i64 slot = step(start, probed);
      bool fresh = false;
      if (!seen.tag) {
        seen = take_slot(at + slot, {wanted, payload});
        fresh = !seen.tag;
        if (fresh && probed > 1) set_filter(start, tag);
      }
      if ((fresh || (seen.tag & tag_bits) == wanted) && is_key(slot, seen.payload)) return {slot, seen.payload, fresh};
    }
  }

  __device__ __forceinline__ Claimed claim(u64 tag, u64 payload) const {
    return claim(tag, payload, [](i64, u64) { return true; });
  }

  // Returns how far it is from a slot to the next that may be free or wanted. It loads several at once, because a call
  // takes as long as its longest probe.
  __device__ __forceinline__ u32 steps_to_try(i64 slot, u32 wanted) const {
    u32 steps = CLAIM_AHEAD + 1;
#pragma unroll
    for (u32 by = CLAIM_AHEAD; by; --by) {
      u32 low = load_cached(reinterpret_cast<const u32*>(&at[step(slot, by)].tag));
      steps = !low || !((low ^ wanted) & ~CompactSlot::BORROWED) ? by : steps;
    }
    return steps;
  }
};

using Slots = SlotsOf<false>;

}  // namespace ks::hashing
