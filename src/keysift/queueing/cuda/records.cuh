// Copies between a queue's records and the rows of the caller's arrays.
#pragma once
#include "cuda/include/base.cuh"
#include "queueing/cuda/arguments.py.cuh"

namespace ks::queueing {

// A field is the keys, or one leaf of the values.
struct Field {
  u8* array;
  i64 bytes, offset;
};

template <int FIELDS> struct Fields {
  KS_FIELDS(queueing, Fields)
  __device__ Field operator[](int i) const { return {arrays[i], bytes[i], offsets[i]}; }
};

// The lanes take turns at the units of all their entries, and each has several loads under way.
template <class Unit> __device__ __forceinline__ void move_units(u8* own_target, const u8* own_source, i64 bytes) {
  constexpr int LOADS = 4;
  const auto load = [](const u8* from, i64 unit) { return from ? reinterpret_cast<const Unit*>(from)[unit] : Unit{}; };
  if (bytes == sizeof(Unit)) {
    if (own_target) *reinterpret_cast<Unit*>(own_target) = load(own_source, 0);
    return;
  }
  const i64 units = u64(bytes) / sizeof(Unit);
  const u32 divisor = min(units, i64(WARP + 1)), owners = bit_length(__ballot_sync(ALL_LANES, own_target != nullptr));
  u32 owner = lane_index() / divisor;
  i64 unit = lane_index() % divisor;
#pragma unroll 1
  while (__any_sync(ALL_LANES, owner < owners)) {
    Unit held[LOADS], *targets[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const auto* source = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, u64(own_source), owner));
      auto* target = reinterpret_cast<Unit*>(__shfl_sync(ALL_LANES, u64(own_target), owner));
      targets[i] = owner < owners && target ? target + unit : nullptr;
      held[i] = load(targets[i] ? source : nullptr, unit);
      owner += WARP / divisor, unit += WARP % divisor;
      if (unit >= units) ++owner, unit -= units;
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (targets[i]) *targets[i] = held[i];
    }
  }
}

// Each lane with a target copies one field of one entry there. A null source gives zeros. The whole warp calls.
__device__ __forceinline__ void move_field(const Field& field, u8* target, const u8* source) {
  const u32 alignment = u32(u64(field.array)) | u32(field.bytes);  // In a record, it is aligned as well as its size.
  if (field.bytes == 0) return;
  if (alignment % 16 == 0) move_units<uint4>(target, source, field.bytes);
  else if (alignment % 8 == 0) move_units<u64>(target, source, field.bytes);
  else if (alignment % 4 == 0) move_units<u32>(target, source, field.bytes);
  else if (alignment % 2 == 0) move_units<u16>(target, source, field.bytes);
  else move_units<u8>(target, source, field.bytes);
}

}  // namespace ks::queueing
