// The sampling kernel's argument, and how a row reads its own parameters from it.
#pragma once
#include "cuda/include/base.cuh"
#include "sampling/cuda/arguments.py.cuh"

namespace ks::sampling {

struct SampleArguments {
  KS_FIELDS(sampling, SampleArguments)

  __device__ void set_token(i64 row, i64 token) const {
    if (token_bytes == 8) static_cast<i64*>(tokens)[row] = token;
    else static_cast<i32*>(tokens)[row] = i32(token);
  }
};

// Reads one parameter in each of a block's first threads. The load is in flight while the row is first read.
struct ParameterReader {
  const u32* address = nullptr;
  u32 low = 0, high = 0;
  bool is_wide = false, is_unsigned = false;

  __device__ ParameterReader(const SampleArguments& call, i64 row) {
    int which = threadIdx.x;
    if (which >= PARAMETERS) return;
    is_wide = u32(call.is_wide) >> which & 1;
    is_unsigned = u32(call.is_unsigned) >> which & 1;
    low = u32(call.scalars[which]);
    high = u32(call.scalars[which] >> 32);
    address = call.arrays[which] + (u32(call.is_per_row) >> which & 1 ? row << is_wide : 0);
  }

  __device__ void load() {
    if (address) low = address[0], high = address[is_wide];
  }

  // Stores an integer as 64 bits, and a float as 32.
  __device__ void publish(u64* parameters) const {
    int which = threadIdx.x;
    if (which >= PARAMETERS) return;
    u64 word = u64(is_wide ? high : is_unsigned ? 0 : i32(low) >> 31) << 32 | low;
    static_assert(TEMPERATURE == TOP_P + 1 && MIN_P == TOP_P + 2, "the floats are neighbours");
    bool is_float64 = is_wide && which >= TOP_P && which <= MIN_P;
    parameters[which] = is_float64 ? __float_as_uint(f32(bit_cast<f64>(word))) : word;
  }
};

// A row's filters are 0, 1, 1 and 0 when they are off. Every way to keep the best token alone becomes a top-k of 1.
struct Filters {
  int top_k;
  f32 top_p, temperature, min_p;

  __device__ Filters(const u64* parameters, int vocab) {
    auto number = [&](int which) { return __uint_as_float(u32(parameters[which])); };
    top_k = parameters[TOP_K] < u64(vocab) ? int(parameters[TOP_K]) : 0;
    top_p = fminf(number(TOP_P), 1.0f);
    temperature = number(TEMPERATURE);
    min_p = fmaxf(number(MIN_P), 0.0f);
    if (top_p <= 0.0f || temperature <= 0.0f || min_p > 1.0f) top_k = 1, top_p = 1.0f, min_p = 0.0f;
    if (!(temperature > 0.0f)) temperature = 1.0f;
  }
};

}  // namespace ks::sampling
