// How tokens are ranked and weighed. cpu_weights.py is its twin.
//
// A weight is an integer of at most 2^39, so sums are exact in any order, and 2^23 of them fit in 63 bits.
#pragma once
#include "cuda/include/order.cuh"
#include "sampling/numerics.cuh"

constexpr int INDEX_BITS = 23;
constexpr int LAST_INDEX = (1 << INDEX_BITS) - 1;
constexpr f32 FULL_WEIGHT = 549755813888.0f;
constexpr f32 LARGEST_FLOAT = 3.40282347e38f;

__device__ __forceinline__ f32 infinity() { return __uint_as_float(INFINITY_BITS<f32>); }
__device__ __forceinline__ f32 finite(f32 value) { return fminf(value, LARGEST_FLOAT); }

// `ordered`, for a value that is not NaN.
__device__ __forceinline__ u32 key_of(f32 value) {
  u32 bits = __float_as_uint(value);
  return i32(bits) < 0 ? 0u - bits : bits | SIGN_BIT<f32>;
}
__device__ __forceinline__ f32 value_of_key(u32 key) { return __uint_as_float(from_ordered<f32>(key)); }

// A token as one integer that is greater for the better token: by value, and then by lower index.
// A set of best tokens is given by its cut, and holds the ranks that are at least that.
using Rank = u64;
__device__ __forceinline__ Rank rank_of(f32 value, int index) {
  return u64(key_of(value)) << INDEX_BITS | u32(LAST_INDEX - index);
}
__device__ __forceinline__ f32 value_of(Rank rank) { return value_of_key(u32(rank >> INDEX_BITS)); }
__device__ __forceinline__ int index_of(Rank rank) { return LAST_INDEX - int(rank & LAST_INDEX); }
__device__ __forceinline__ Rank cut_at(f32 value) { return rank_of(value, LAST_INDEX); }

// A cut, unpacked for testing many tokens. It never holds a NaN.
struct Prefix {
  f32 value, next_value;
  int index;

  __device__ explicit Prefix(Rank cut)
      : value(value_of(cut)), next_value(value_of(cut + (1 << INDEX_BITS))), index(index_of(cut)) {}
  __device__ bool holds(f32 x, int at) const { return x >= (at <= index ? value : next_value); }
  // A token's value as a scale takes it: with no weight unless it is held.
  __device__ f32 admit(f32 x, int at) const { return holds(x, at) ? finite(x) : -infinity(); }
};

// The cut that keeps the values of at least `exact`.
__device__ __forceinline__ Rank cut_at_least(f64 exact) {
  f32 nearest = f32(exact);
  return cut_at(nearest) + (f64(nearest) < exact ? 1 << INDEX_BITS : 0);
}

// Adds up to 4,095 shares of the full weight, each rounded to an integer, without 64-bit instructions.
struct WeightSum {
  u32 high = 0, low = 0;

  __device__ void add(f32 share) {
    f32 upper = fmaf(share, 524288.0f, ROUNDER);
    f32 lower = fmaf(fmaf(share, 524288.0f, ROUNDER - upper), 1048576.0f, ROUNDER);
    high += __float_as_uint(upper) - ROUNDER_BITS;
    low += __float_as_uint(lower) - ROUNDER_BITS;
  }
  __device__ u64 total() const { return (u64(high) << 20) + u64(i64(i32(low))); }
};

// For a value that is not NaN.
template <class Scale> __device__ __forceinline__ u64 weight_of(const Scale& scale, f32 value) {
  WeightSum sum;
  sum.add(scale.share(finite(value)));
  return sum.total();
}

// The least mass that is at least a fraction `p` of `total`, for p between 0 and 1.
__device__ __forceinline__ u64 mass_needed(f32 p, u64 total) {
  u64 fraction = u64(p * 18446744073709551616.0f);
  u64 needed = __umul64hi(fraction, total) + (fraction * total != 0);
  return needed ? needed : 1;
}

// The two scales weigh the values of a row whose largest is `top`. Each has:
// - `LOWEST`, the least value with any weight, and `all()`, the cut that keeps the tokens with weight;
// - `share(x)`, from 0 to 1, and 0 for NaN and below `LOWEST`. An infinite `top` counts as the largest float;
// - `at_least(ratio)`, the cut that keeps the tokens weighing at least `ratio` times as much as the first;
// - `distance(x)`, which never falls as x falls from `top`, roughly as the logarithm of the weight does.

// Probabilities are scaled by a power of two, which is exact.
struct ProbabilityScale {
  static constexpr f32 LOWEST = 1.40129846e-45f;
  f32 top, factor;

  __device__ ProbabilityScale(f32 top, f32) : top(top) {
    int exponent = __float_as_uint(top) >> 23;
    factor = __uint_as_float(exponent < 253 ? (253 - exponent) << 23 : 0x00200000);
  }
  __device__ Rank all() const { return cut_at(top == infinity() ? top : LOWEST); }
  __device__ f32 share(f32 x) const { return __saturatef(x * factor); }
  __device__ Rank at_least(f64 ratio) const { return cut_at_least(ratio * f64(top)); }
  __device__ f32 distance(f32 x) const { return f32(__float_as_uint(top) - __float_as_uint(x)); }
};

// Logits are halved first, so that no difference of two overflows.
struct LogitScale {
  static constexpr f32 LOWEST = -LARGEST_FLOAT;
  f32 top, temperature, shift, rate;

  __device__ LogitScale(f32 top, f32 temperature)
      : top(top), temperature(temperature), shift(-0.5f * finite(top)), rate(finite(2.88539008f / temperature)) {}
  __device__ Rank all() const { return cut_at(top == infinity() ? top : LOWEST); }
  __device__ f32 share(f32 x) const { return power_of_two(fmaxf(fmaf(x, 0.5f, shift) * rate, -64.0f)); }
  __device__ Rank at_least(f64 ratio) const {
    return cut_at_least(f64(top) + f64(finite(temperature)) * natural_log(ratio));
  }
  __device__ f32 distance(f32 x) const { return -fmaf(x, 0.5f, shift); }
  __device__ f32 log_probability(f32 x, u64 mass) const {
    f64 below_top = x == top ? 0.0 : (f64(x) - f64(top)) / f64(temperature);
    return f32(below_top - natural_log(f64(mass) / f64(FULL_WEIGHT)));
  }
};
