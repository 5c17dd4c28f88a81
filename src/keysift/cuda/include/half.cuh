// 16-bit floats to and from float32. Rounding is to nearest, ties to even.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

__device__ __forceinline__ f32 to_f32(f32 x) { return x; }
__device__ __forceinline__ f32 to_f32(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

__device__ __forceinline__ f32 to_f32(f16 x) {
#ifdef __CUDA_ARCH__
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return f32(bit_cast<_Float16>(x));
#endif
}

// A NaN becomes the positive quiet one.
template <class T> __device__ __forceinline__ T from_f32(f32 x) {
  if constexpr (is_same<T, bf16>) {
    u32 bits = __float_as_uint(x);
    return {u16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (is_same<T, f16>) {
    if (x != x) return {0x7e00};
#ifdef __CUDA_ARCH__
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
#else
    return bit_cast<f16>(_Float16(x));
#endif
  } else {
    return x;
  }
}

}  // namespace ks
