// The one order of all dtypes: -0.0 equals 0.0; all NaNs are equal, and greater than +inf. order.py is its twin.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

// The bits of +inf; 0 for integers.
template <class T> constexpr Bits<T> INFINITY_BITS = 0;
template <> constexpr u16 INFINITY_BITS<f16> = 0x7c00;
template <> constexpr u16 INFINITY_BITS<bf16> = 0x7f80;
template <> constexpr u32 INFINITY_BITS<f32> = 0x7f800000u;
template <> constexpr u64 INFINITY_BITS<f64> = 0x7ff0000000000000ull;

template <class T> constexpr bool is_float = INFINITY_BITS<T> != 0;
template <class T> constexpr bool is_unsigned = is_same<T, Bits<T>>;
template <class T> constexpr Bits<T> SIGN_BIT = is_unsigned<T> ? 0 : Bits<T>(1) << (8 * sizeof(T) - 1);

// Returns the sort key: an unsigned integer that compares as the element with these bits does.
// Its complement reverses the order.
template <class T> __device__ __forceinline__ Bits<T> ordered(Bits<T> bits) {
  using U = Bits<T>;
  if constexpr (is_float<T>) {
    U magnitude = bits & U(~SIGN_BIT<T>);
    U key = bits & SIGN_BIT<T> ? U(SIGN_BIT<T> - magnitude) : U(bits | SIGN_BIT<T>);
    return magnitude > INFINITY_BITS<T> ? U(~U(0)) : key;
  } else {
    return bits ^ SIGN_BIT<T>;
  }
}

// The inverse of `ordered`, except that a zero comes back as 0.0 and a NaN as one fixed NaN.
template <class T> __device__ __forceinline__ Bits<T> from_ordered(Bits<T> key) {
  using U = Bits<T>;
  if constexpr (is_float<T>) return key & SIGN_BIT<T> ? U(key ^ SIGN_BIT<T>) : U(U(0) - key);
  else return key ^ SIGN_BIT<T>;
}

}  // namespace ks
