// Masses that are weighed by the largest value so far, and rescaled once the row's largest is known, as in an online
// softmax. They are right to within a known error.
#pragma once
#include "cuda/include/collective.cuh"
#include "sampling/cuda/weights.cuh"

namespace ks::sampling {

// A thread adds batches of tokens, each after it has raised its `top` to theirs. The warp then packs its mass into a
// word, from which `top_of` and `mass_of` read. `error` bounds the sum of all words' errors, apart from the rounding
// to whole units, if no thread added more than so many batches. It is `NO_BOUND` if the words say nothing.
template <class Scale> struct LocalMass;
constexpr u64 NO_BOUND = 1ull << 62;

// Probabilities are scaled by a power of two, so their masses need only a shift.
template <> struct LocalMass<ProbabilityScale> {
  static constexpr int MASS_BITS = 56, LAST_SCALED_EXPONENT = 252;
  u64 mass = 0;
  int exponent = 0;

  __device__ explicit LocalMass(const ProbabilityScale&) {}
  __device__ void raise(f32 top) { shift_to(exponent_of(top)); }

  template <class Batch> __device__ __forceinline__ void add(const Batch& batch) {
    const ProbabilityScale scale(__uint_as_float(exponent << 23), 1.0f);
    WeightSum sum;
#pragma unroll
    for (const auto& tokens : batch) {
#pragma unroll
      for (f32 value : tokens.values().at) sum.add(scale.share(value));
    }
    mass += sum.total();
  }

  __device__ u64 word_of_warp() {
    shift_to(warp_reduce(exponent, Max()));
    return u64(exponent) << MASS_BITS | warp_sum_u64(mass);
  }

  __device__ static f32 top_of(u64 word) { return __uint_as_float(u32(word >> MASS_BITS) << 23); }
  __device__ static u64 mass_of(u64 word, const ProbabilityScale& scale) {
    return (word & ((1ull << MASS_BITS) - 1)) >> min(exponent_of(scale.top) - int(word >> MASS_BITS), 63);
  }
  __device__ static u64 error(const ProbabilityScale& scale, u64, int) {
    return exponent_of(scale.top) <= LAST_SCALED_EXPONENT ? 0 : NO_BOUND;
  }

 private:
  __device__ static int exponent_of(f32 value) { return __float_as_uint(value) >> 23 & 0xff; }
  __device__ void shift_to(int to) { mass >>= min(to - exponent, 63), exponent = to; }
};

// Logits are weighed by the hardware's approximate exponential and added as floats, in a third of the instructions.
template <> struct LocalMass<LogitScale> {
  LogitScale scale;
  f32 sum = 0.0f;

  __device__ explicit LocalMass(const LogitScale& lowest) : scale(lowest) {}

  __device__ void raise(f32 top) {
    const f32 old = finite(scale.top);
    scale = scale.with_top(fmaxf(top, LogitScale::LOWEST));
    sum *= share(scale, old);
  }

  template <class Batch> __device__ __forceinline__ void add(const Batch& batch) {
    f32 of_batch = 0.0f;
#pragma unroll
    for (const auto& tokens : batch) {
      f32 of_vector = 0.0f;
#pragma unroll
      for (f32 value : tokens.values().at) of_vector += share(scale, value);
      of_batch += of_vector;
    }
    sum += of_batch;
  }

  __device__ u64 word_of_warp() {
    raise(number_of(warp_reduce(ordered_number(scale.top), Max())));
    return u64(__float_as_uint(scale.top)) << 32 | __float_as_uint(warp_reduce(sum, Plus()));
  }

  __device__ static f32 top_of(u64 word) { return __uint_as_float(u32(word >> 32)); }
  __device__ static u64 mass_of(u64 word, const LogitScale& scale) {
    if (scale.top == infinity()) return 1;
    return u64(__uint_as_float(u32(word)) * share(scale, top_of(word)) * FULL_WEIGHT);
  }

  // The relative error is counted in units of 2^-24. A weight of 2^-t has two roundings in its exponent here and two in
  // the exact weight, which make 4 t ln 2; the mean of t is at most INDEX_BITS. A token then goes through a step for
  // itself, each later batch, the warp and the row. A step adds 12: 4 for the exponential, 2 for a product and a sum,
  // and 6 if the exponent rests on subnormals. The sums in a batch and a warp add 21, and the exact weight 10.
  __device__ static u64 error(const LogitScale& scale, u64 total, int batches) {
    constexpr int FIXED = 3 * INDEX_BITS + 3 * 12 + 21 + 10;
    return scale.top == infinity() ? NO_BOUND : ((total >> 24) + 1) * (FIXED + 12 * batches);
  }

 private:
  __device__ static f32 share(const LogitScale& scale, f32 value) { return rough_power_of_two(scale.exponent(value)); }
};

}  // namespace ks::sampling
