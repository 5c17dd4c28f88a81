// The slots of a table, and how they are probed. geometry.py describes the layout.
//
// Invariant: a tag stands in the first slot that was free at or after its home, wrapping within its region. So no
// free slot lies between a tag and its home, and a probe ends at the first free slot.
#pragma once
#include "runtime/base.cuh"

constexpr i64 NONE = -1;
constexpr int REGION = 1024;

struct alignas(16) Slot {
  u64 tag;  // Zero while the slot is free, and then so is the payload.
  u64 payload;
};

// A payload names a row by its complement, so that it is never zero and `atomicMax` keeps the earliest row.
constexpr u64 ROW_BITS = (1ull << 48) - 1;
__device__ __forceinline__ u64 payload_of_row(i64 row) { return ROW_BITS - row; }
__device__ __forceinline__ i64 row_of_payload(u64 payload) { return ~payload & ROW_BITS; }

// In a frozen table, the top 16 bits of a bucket's two payloads are a filter of the tags that found the bucket full.
__device__ __forceinline__ int filter_half(u64 tag) { return tag >> 14 & 1; }
__device__ __forceinline__ u64 filter_bit(u64 tag) { return 1ull << (48 + (tag >> 10 & 15)); }

// May be served by this multiprocessor's cache, and so be stale: writers decide by atomics alone.
__device__ __forceinline__ Slot load_slot(const Slot* slot) {
#ifdef __CUDA_ARCH__
  Slot loaded;
  asm volatile("ld.global.ca.v2.u64 {%0, %1}, [%2];" : "=l"(loaded.tag), "=l"(loaded.payload) : "l"(slot) : "memory");
  return loaded;
#else
  return {__ldca(&slot->tag), __ldca(&slot->payload)};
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

struct Found {
  i64 slot;  // Or NONE.
  u64 payload;
};

struct Claimed {
  i64 slot;
  u64 payload;  // One that the slot has held; it may have risen since.
  bool fresh;   // Whether this thread took the slot.
};

struct Slots {
  Slot* at;
  i64 size;  // Without the spare bucket at the end, where the key whose tag is zero lives under tag 1.
  u64 regions;
  u64 last_in_region;

  __device__ u32 region_of(u64 tag) const { return __umulhi(u32(tag >> 32), u32(regions)); }
  __device__ u32 home_in_region(u64 tag) const { return u32(tag) & u32(last_in_region) & ~1u; }
  __device__ i64 home(u64 tag) const { return tag ? i64(region_of(tag)) * REGION + home_in_region(tag) : size; }
  __device__ i64 step(i64 slot, int by) const { return slot ^ ((u32(slot) ^ u32(slot + by)) & u32(last_in_region)); }

  // Nothing may write tags meanwhile. `is_key(payload)` tells apart keys that share a tag.
  template <bool FILTERED = false, class IsKey> __device__ __forceinline__ Found find(u64 tag, IsKey is_key) const {
    i64 slot = home(tag);
    tag += !tag;
    for (int probed = 0; probed < REGION; probed += 2, slot = step(slot, 2)) {
      Slot first = at[slot], second = at[slot + 1];
      if (first.tag == tag && is_key(first.payload)) return {slot, first.payload};
      if (second.tag == tag && is_key(second.payload)) return {slot + 1, second.payload};
      if (!second.tag) break;
      if (FILTERED && probed == 0 && !((filter_half(tag) ? second : first).payload & filter_bit(tag))) break;
    }
    return {NONE, 0};
  }

  // Finds a key's slot or takes a free one, offering it `payload`. Tags only ever go from zero to their final value
  // meanwhile, so all threads with one key pass the same slots and stop at the same one.
  // `is_key(slot, payload)` may bring the payload up to date.
  template <class IsKey> __device__ __forceinline__ Claimed claim(u64 tag, u64 payload, IsKey is_key) const {
    i64 slot = home(tag);
    tag += !tag;
    for (int probed = 0; probed < REGION; ++probed, slot = step(slot, 1)) {
      Slot seen = load_slot(at + slot);
      // A loop of its own, so that the lanes of a warp meet again before the atomic.
      while (seen.tag && seen.tag != tag && ++probed < REGION) {
        slot = step(slot, 1);
        seen = load_slot(at + slot);
      }
      bool fresh = false;
      if (!seen.tag) {
        seen = take_slot(at + slot, {tag, payload});
        fresh = !seen.tag;
      }
      if ((fresh || seen.tag == tag) && is_key(slot, seen.payload)) return {slot, seen.payload, fresh};
    }
    __trap();  // A region is full. At the highest load that geometry.py allows, the odds are below 2^-130.
    return {};
  }
};
