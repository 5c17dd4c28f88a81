// The arguments of the sampling kernel, in the order of operation.py and cuda.py, and how a row reads its own.
#pragma once
#include "cuda/include/base.cuh"

enum Job { TOKENS, RAW_LOGPROBS, FILTERED_LOGPROBS, FILTER };
enum Parameter { TOP_K, TOP_P, TEMPERATURE, MIN_P, SEED, OFFSET, PARAMETERS };

struct Call {
  const void* values;
  const u32* arrays[PARAMETERS];  // Null where the scalar applies.
  void* tokens;
  f32* floats;  // A logprob for each row, or the filtered rows.
  i64 stride;
  u64 scalars[PARAMETERS];  // Integers, or the bits of a float64.
  i64 fallback;
  u64 wide, is_unsigned, per_row;  // A bit for each parameter. One that is not wide has 4 bytes.
  i64 rows, vocab, batches, token_bytes;

  __device__ void set_token(i64 row, i64 token) const {
    if (token_bytes == 8) static_cast<i64*>(tokens)[row] = token;
    else static_cast<i32*>(tokens)[row] = i32(token);
  }
};

// Reads one parameter in each of a block's first threads. The load is in flight while the row is surveyed.
struct ParameterReader {
  const u32* address = nullptr;
  u32 low = 0, high = 0;
  bool is_wide = false, is_unsigned = false;

  __device__ ParameterReader(const Call& call, i64 row) {
    int which = threadIdx.x;
    if (which >= PARAMETERS) return;
    is_wide = u32(call.wide) >> which & 1;
    is_unsigned = u32(call.is_unsigned) >> which & 1;
    low = u32(call.scalars[which]);
    high = u32(call.scalars[which] >> 32);
    address = call.arrays[which] + (u32(call.per_row) >> which & 1 ? row << is_wide : 0);
  }

  __device__ void load() {
    if (address) low = address[0], high = address[is_wide];
  }

  // Integers get 64 bits, and floats 32.
  __device__ void publish(u64* parameters) const {
    int which = threadIdx.x;
    if (which >= PARAMETERS) return;
    u64 word = u64(is_wide ? high : is_unsigned ? 0 : i32(low) >> 31) << 32 | low;
    bool is_float64 = is_wide && which >= TOP_P && which <= MIN_P;
    parameters[which] = is_float64 ? __float_as_uint(f32(bit_cast<f64>(word))) : word;
  }
};

// A row's filters. Off, they are 0, 1, 1 and 0; every way to keep the first token alone becomes a top-k of 1.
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
