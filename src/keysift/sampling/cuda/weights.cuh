// Sort keys and fixed-point weights of tokens. cpu/weights.py is its twin.
// A weight is an integer, so sums of weights (masses) are exact in any order.
#pragma once
#include "cuda/include/math.cuh"
#include "cuda/include/order.cuh"
#include "sampling/layout.py.cuh"

namespace ks::sampling {

static_assert(WEIGHT_BITS + INDEX_BITS < 63, "the mass of a whole row fits in 63 bits");
constexpr f32 FULL_WEIGHT = 1ull << WEIGHT_BITS;
constexpr f32 LARGEST_FLOAT = 3.40282347e38f;

__device__ __forceinline__ f32 infinity() { return __uint_as_float(INFINITY_BITS<f32>); }
__device__ __forceinline__ f32 finite(f32 value) { return fminf(value, LARGEST_FLOAT); }

// Gives what `ordered` does, in fewer instructions, for a value that is not NaN.
__device__ __forceinline__ u32 ordered_number(f32 value) {
  u32 bits = __float_as_uint(value);
  return i32(bits) < 0 ? 0u - bits : bits | SIGN_BIT<f32>;
}
__device__ __forceinline__ f32 number_of(u32 key) { return __uint_as_float(from_ordered<f32>(key)); }

// A token's sort key is greater for the better token: by value, and then by lower index.
// A threshold is a sort key too. It keeps the tokens whose keys are at least as great: a prefix of the sorted row.
using SortKey = u64;
__device__ __forceinline__ SortKey key_of(f32 value, int index) {
  return u64(ordered_number(value)) << INDEX_BITS | u32(LAST_INDEX - index);
}
__device__ __forceinline__ f32 value_of(SortKey key) { return number_of(u32(key >> INDEX_BITS)); }
__device__ __forceinline__ int index_of(SortKey key) { return LAST_INDEX - int(key & LAST_INDEX); }
__device__ __forceinline__ SortKey threshold_at(f32 value) { return key_of(value, LAST_INDEX); }

// The filters keep a prefix of this mass.
struct Kept {
  SortKey threshold;
  u64 mass;
};

// Unpacks a threshold for testing many tokens. The prefix never holds a NaN.
struct Prefix {
  f32 value, next_value;
  int index;

  __device__ explicit Prefix(SortKey threshold)
      : value(value_of(threshold)), next_value(value_of(threshold + (1 << INDEX_BITS))), index(index_of(threshold)) {}
  __device__ bool holds(f32 x, int at) const { return x >= (at <= index ? value : next_value); }
  // Returns a token's value as a scale takes it, which has no weight unless the prefix holds the token.
  __device__ f32 mask(f32 x, int at) const { return holds(x, at) ? finite(x) : -infinity(); }
};

// Returns the threshold that keeps the values of at least `exact`.
__device__ __forceinline__ SortKey threshold_at_least(f64 exact) {
  f32 nearest = f32(exact);
  return threshold_at(nearest) + (f64(nearest) < exact ? 1 << INDEX_BITS : 0);
}

// Adds up to 4,095 shares of the full weight, each rounded to an integer, without 64-bit instructions.
struct WeightSum {
  static_assert(WEIGHT_BITS == 19 + 20, "the two words count units of 2^-19 and of 2^-39");
  u32 high = 0, low = 0;

  __device__ void add(f32 share) {
    f32 upper = fmaf(share, 524288.0f, ROUNDER);
    f32 lower = fmaf(fmaf(share, 524288.0f, ROUNDER - upper), 1048576.0f, ROUNDER);
    high += __float_as_uint(upper) - ROUNDER_BITS;
    low += __float_as_uint(lower) - ROUNDER_BITS;
  }
  __device__ u64 total() const { return (u64(high) << 20) + u64(i64(i32(low))); }
};

// The value must not be NaN.
template <class Scale> __device__ __forceinline__ u64 weight_of(const Scale& scale, f32 value) {
  WeightSum sum;
  sum.add(scale.share(finite(value)));
  return sum.total();
}

// Returns the least mass that is at least a fraction `p` of `total`, for p between 0 and 1.
__device__ __forceinline__ u64 mass_needed(f32 p, u64 total) {
  u64 fraction = u64(p * 18446744073709551616.0f);
  u64 needed = __umul64hi(fraction, total) + (fraction * total != 0);
  return needed ? needed : 1;
}

// The two scales weigh the values of a row whose largest is `top`. Each has:
// - `LOWEST`, the least value with any weight, and `all()`, the threshold that keeps the tokens with weight;
// - `with_top(top)`, the scale of another row at the same temperature;
// - `share(x)`, from 0 to 1, and 0 for NaN and below `LOWEST`. An infinite `top` counts as the largest float;
// - `at_least(ratio)`, the threshold that keeps the tokens weighing at least `ratio` times as much as the best;
// - `near(ratio)`, which is quicker, and does that for a ratio within a thousandth of this one;
// - `distance(x)`, which never falls as x falls from `top`, roughly as the logarithm of the weight does;
// - `filtered(x, mass)` and `dropped()`, which a filtered row holds for a kept token and for any other.

// Probabilities are scaled by a power of two, which is exact.
struct ProbabilityScale {
  static constexpr f32 LOWEST = 1.40129846e-45f;
  f32 top, factor;

  __device__ ProbabilityScale(f32 top, f32) : top(top) {
    int exponent = __float_as_uint(top) >> 23;
    factor = __uint_as_float(exponent < 253 ? (253 - exponent) << 23 : 0x00200000);
  }
  __device__ ProbabilityScale with_top(f32 other) const { return {other, 1.0f}; }
  __device__ SortKey all() const { return threshold_at(top == infinity() ? top : LOWEST); }
  __device__ f32 share(f32 x) const { return __saturatef(x * factor); }
  __device__ SortKey at_least(f64 ratio) const { return threshold_at_least(ratio * f64(top)); }
  __device__ SortKey near(f32 ratio) const { return at_least(ratio); }
  __device__ f32 distance(f32 x) const { return f32(__float_as_uint(top) - __float_as_uint(x)); }
  __device__ f32 filtered(f32 x, u64 mass) const { return share(finite(x)) * FULL_WEIGHT / f32(mass); }
  __device__ static f32 dropped() { return 0.0f; }
};

// Logits are halved first, so that no difference of two overflows.
struct LogitScale {
  static constexpr f32 LOWEST = -LARGEST_FLOAT;
  f32 top, temperature, shift, rate;

  __device__ LogitScale(f32 top, f32 temperature)
      : top(top), temperature(temperature), shift(-0.5f * finite(top)),
        rate(finite(f32(TWO_OVER_LN2) / temperature)) {}
  __device__ LogitScale with_top(f32 other) const {
    LogitScale scale = *this;
    scale.top = other, scale.shift = -0.5f * finite(other);
    return scale;
  }
  __device__ SortKey all() const { return threshold_at(top == infinity() ? top : LOWEST); }
  __device__ f32 exponent(f32 x) const { return fmaxf(fmaf(x, 0.5f, shift) * rate, -64.0f); }
  __device__ f32 share(f32 x) const { return power_of_two(exponent(x)); }
  __device__ SortKey at_least(f64 ratio) const {
    return threshold_at_least(f64(top) + f64(finite(temperature)) * natural_log(ratio));
  }
  __device__ SortKey near(f32 ratio) const {
    return threshold_at_least(f64(top) + f64(finite(temperature)) * (0.693147f * log2f(ratio)));
  }
  __device__ f32 distance(f32 x) const { return -fmaf(x, 0.5f, shift); }
  __device__ f32 filtered(f32 x, u64) const { return x == infinity() ? x : x / temperature; }
  __device__ static f32 dropped() { return -infinity(); }
  __device__ f32 log_probability(f32 x, u64 mass) const {
    f64 below_top = x == top ? 0.0 : (f64(x) - f64(top)) / f64(temperature);
    return f32(below_top - natural_log(f64(mass) / f64(FULL_WEIGHT)));
  }
};

}  // namespace ks::sampling
