// Reads small arguments whose dtype is known only at run time, so that it costs no kernel of its own.
#pragma once
#include "cuda/include/half.cuh"
#include "cuda/include/order.cuh"
#include "selection/cuda/arguments.py.cuh"

namespace ks::selection {

// Returns any number as a count from 0 to `limit`.
template <class T, class Position> __device__ __forceinline__ Position clamp_count(T number, Position limit) {
  if constexpr (is_same<T, f16> || is_same<T, bf16>) return clamp_count(to_f32(number), limit);
  else if constexpr (is_float<T>) return number > 0 ? Position(number < f64(limit) ? f64(number) : f64(limit)) : 0;
  else return number > 0 ? Position(min(u64(number), u64(limit))) : 0;
}

struct Numbers {
  KS_FIELDS(selection, Numbers)

  // These call use(array) with the array's own type.
  template <class Use> __device__ __forceinline__ void with_integer_type(Use use) const {
    if (type == I64) return use(static_cast<const i64*>(address));
    if (type == I32) return use(static_cast<const i32*>(address));
    switch (type) {
      case I8: return use(static_cast<const i8*>(address));
      case U8: return use(static_cast<const u8*>(address));
      case I16: return use(static_cast<const i16*>(address));
      case U16: return use(static_cast<const u16*>(address));
      case U32: return use(static_cast<const u32*>(address));
      default: return use(static_cast<const u64*>(address));
    }
  }

  template <class Use> __device__ __forceinline__ void with_type(Use use) const {
    if (type < F16) return with_integer_type(use);
    switch (type) {
      case F16: return use(static_cast<const f16*>(address));
      case BF16: return use(static_cast<const bf16*>(address));
      case F32: return use(static_cast<const f32*>(address));
      default: return use(static_cast<const f64*>(address));
    }
  }

  __device__ __forceinline__ u64 word(u64 i) const {
    u64 found;
    with_integer_type([&](auto* array) { found = array[i]; });
    return found;
  }

  template <class Position> __device__ __forceinline__ Position count(Position i, Position limit) const {
    const u64 found = word(i);
    return type != U64 && i64(found) < 0 ? 0 : min(found, u64(limit));
  }
};

}  // namespace ks::selection
