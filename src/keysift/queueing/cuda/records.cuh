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

// Moves every `stride`th unit from the `first` on. A null source gives zeros.
template <class Unit>
__device__ __forceinline__ void move_units(u8* target, const u8* source, i64 bytes, int first, int stride) {
#pragma unroll 1
  for (i64 at = first * sizeof(Unit); at < bytes; at += stride * sizeof(Unit)) {
    *reinterpret_cast<Unit*>(target + at) = source ? *reinterpret_cast<const Unit*>(source + at) : Unit{};
  }
}

__device__ __forceinline__ void move_bytes(const Field& field, u8* target, const u8* source, int first, int stride) {
  const u32 alignment = u32(u64(field.array)) | u32(field.bytes);  // In a record, it is aligned as well as its size.
  if (alignment % 16 == 0) move_units<uint4>(target, source, field.bytes, first, stride);
  else if (alignment % 8 == 0) move_units<u64>(target, source, field.bytes, first, stride);
  else if (alignment % 4 == 0) move_units<u32>(target, source, field.bytes, first, stride);
  else move_units<u8>(target, source, field.bytes, first, stride);
}

// Each lane with a target copies one field of one entry there. The whole warp calls, and shares the wide ones.
__device__ __forceinline__ void move_field(const Field& field, u8* target, const u8* source) {
  constexpr int WIDE = 64;
  if (field.bytes < WIDE) {
    if (target) move_bytes(field, target, source, 0, 1);
    return;
  }
  for (u32 lanes = __ballot_sync(ALL_LANES, target != nullptr); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    move_bytes(field, reinterpret_cast<u8*>(__shfl_sync(ALL_LANES, u64(target), owner)),
               reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, u64(source), owner)), lane_index(), WARP);
  }
}

}  // namespace ks::queueing
