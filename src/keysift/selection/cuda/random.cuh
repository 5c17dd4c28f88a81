// The random numbers of `segment_sample`. cpu/random.py gives the same bits.
//
// Philox gives each result row a stream, and SplitMix64 gives any word of a stream in a few instructions.
#pragma once
#include "cuda/include/philox.cuh"
#include "selection/cuda/numbers.cuh"

namespace ks::selection {

struct RowWord {
  KS_FIELDS(selection, RowWord)
  __device__ __forceinline__ u64 of(u64 row) const { return array.address ? array.word(row * step) : number; }
};

struct Randomness {
  KS_FIELDS(selection, Randomness)

  // The counter's last word is complemented, which keeps these streams apart from those of the token samplers.
  __device__ __forceinline__ u64 stream(u64 row) const {
    const u64 counter = seed.step ? 0 : row;
    return philox(seed.of(row), offset.of(row), counter, ~u32(counter >> 32));
  }
};

// Only the leading bits are used, so the last step of SplitMix64, which mixes those into the others, is left out.
__device__ __forceinline__ u64 random_word(u64 stream, u64 i) {
  u64 word = stream + i * 0x9e3779b97f4a7c15ull;
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9ull;
  return (word ^ word >> 27) * 0x94d049bb133111ebull;
}

__device__ __forceinline__ u64 random_below(u64 stream, u64 i, u64 bound) {
  return __umul64hi(random_word(stream, i), bound);
}

// Returns -ln(1 - u) for a uniform u. Small results, which win the race, keep all their 24 bits.
__device__ __forceinline__ f32 random_exponential(u64 stream, u64 i) {
  const f32 u = fminf(fmaf(__ull2float_rn(random_word(stream, i)), 0x1p-64f, 0x1p-64f), 0x1.fffffep-1f);
  const i32 bits = __float_as_int(1.0f - u), exponent = (bits - 0x3f3504f3) >> 23;
  const f32 z = exponent ? __int_as_float(bits - exponent * (1 << 23)) - 1.0f : -u;
  f32 series = fmaf(-0.104382038f, z, 0.16088213f);  // It becomes ln(1 + z) / z.
  series = fmaf(series, z, -0.171036914f);
  series = fmaf(series, z, 0.199175119f);
  series = fmaf(series, z, -0.249833241f);
  series = fmaf(series, z, 0.333343685f);
  series = fmaf(series, z, -0.500000894f);
  series = fmaf(series, z, 1.0f);
  return -fmaf(f32(exponent), 0.693147182f, series * z);
}

// Returns 1 / x for x from 1 to 2 by Newton's method, which unlike a division has no branch.
__device__ __forceinline__ f32 reciprocal(f32 x) {
  f32 guess = fmaf(fmaf(0.323232323f, x, -1.45454545f), x, 2.12121212f);
  guess = fmaf(guess, fmaf(-x, guess, 1.0f), guess);
  return fmaf(guess, fmaf(-x, guess, 1.0f), guess);
}

// The exponential race of Efraimidis and Spirakis: the k least of exponential / weight are k successive draws.
// The key is that quotient as a float with a wider exponent. Infinite weights come before all others, as equals,
// and an entry without weight gets the greatest key.
template <class T> __device__ __forceinline__ auto race_key(Bits<T> bits, u64 stream, u64 i) {
  using Float = Conditional<sizeof(T) == 8, f64, f32>;
  using Key = Bits<Float>;
  constexpr int FRACTION = sizeof(T) == 8 ? 52 : 23, INFINITE = INFINITY_BITS<Float> >> FRACTION;
  Float weight;
  if constexpr (sizeof(T) == 8) weight = bit_cast<f64>(bits);
  else weight = to_f32(bit_cast<T>(bits));
  const bool is_tiny = weight < Float(0x1p-64f);
  const Key normal = bit_cast<Key>(is_tiny ? weight * Float(0x1p64f) : weight);
  int exponent = int(normal >> FRACTION) - (is_tiny ? 64 : 0);
  if (exponent == INFINITE) exponent += 72;  // The quotients below span fewer powers of two than this.
  const f32 mantissa = __uint_as_float(u32(normal >> (FRACTION - 23)) & 0x7fffff | 0x3f800000);
  const Key key = __float_as_uint(random_exponential(stream, i) * reciprocal(mantissa));
  return weight > 0 ? key + (Key(INFINITE + 16 - exponent) << 23) : ~Key(0);
}

}  // namespace ks::selection
