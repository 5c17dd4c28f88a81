// exp2 and log, written out so that cpu/math.py gives the same bits, and the hardware's exp2 for estimates.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

// Adding this to a float of magnitude below 2^22 leaves the nearest integer in the low bits of the sum.
constexpr f32 ROUNDER = 12582912.0f;
constexpr u32 ROUNDER_BITS = 0x4b400000u;

// Returns 2^t for t from -64 to 0, within 2e-7 of its value, and exactly 1 at 0.
__device__ __forceinline__ f32 power_of_two(f32 t) {
  f32 rounded = t + ROUNDER;
  f32 fraction = t - (rounded - ROUNDER);
  f32 series = fmaf(0.00132647273f, fraction, 0.00967151299f);
  series = fmaf(series, fraction, 0.0555073358f);
  series = fmaf(series, fraction, 0.240222424f);
  series = fmaf(series, fraction, 0.693147004f);
  series = fmaf(series, fraction, 1.0f);
  return __uint_as_float(__float_as_uint(series) + (__float_as_uint(rounded) << 23));
}

// Returns 2^t for t from -64 to 0, within 2^-22 of its value. Its bits may differ between devices.
__device__ __forceinline__ f32 rough_power_of_two(f32 t) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(t));
  return t;
#else
  return exp2f(t);
#endif
}

// Returns ln(x) for a positive normal x, within 1e-12, and exactly 0 at 1.
__device__ inline f64 natural_log(f64 x) {
  i64 bits = bit_cast<i64>(x);
  i64 exponent = (bits - 0x3fe6a09e667f3bcdll) >> 52;
  f64 mantissa = bit_cast<f64>(bits - exponent * (1ll << 52));  // From sqrt(1/2) to sqrt(2).
  f64 s = (mantissa - 1.0) / (mantissa + 1.0);
  f64 series = 0.0;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 2.0 / odd;
  return f64(exponent) * 0.6931471805599453 + series * s;
}

}  // namespace ks
