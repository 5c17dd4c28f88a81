// Inverse transform sampling from a few unfiltered tokens, such as a policy's actions. One thread takes each row, in
// registers, and gives the token or the filtered row that `sample_rows` gives.
#pragma once
#include "cuda/include/half.cuh"
#include "cuda/include/sync.cuh"
#include "sampling/cuda/parameters.cuh"
#include "sampling/tuning.py.cuh"

namespace ks::sampling {

// A row has at most N tokens. It is padded with tokens that weigh nothing, to a multiple of `STEP`.
template <class T, class Scale, int JOB, int N>
__global__ void __launch_bounds__(SHORT_THREADS) sample_tiny_rows(const __grid_constant__ SampleArguments call) {
  constexpr int STEP = 4;
  const int vocab = int(call.vocab);
  i64 number = i64(blockIdx.y) * threads_in_grid() + thread_in_grid();
  if (number >= call.rows) return;
  const T* source = call.row<T>(number);
  Request request(number);
  pdl_wait();
  f32 values[N], top = -infinity();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = i < vocab ? to_f32(source[i]) : -infinity();
  u64 parameters[PARAMETERS] = {};
  read_parameters<1 << SEED | 1 << OFFSET | 1 << TEMPERATURE>(call, request, parameters);
  u64 noise = random_word(call, request, parameters, 0);
#pragma unroll
  for (f32 value : values) top = fmaxf(top, value);
  if (top < Scale::LOWEST) return call.set_nothing<Scale, JOB, false>(number, 0, 1);

  f32 temperature = float_parameter(parameters, TEMPERATURE);
  bool is_greedy = temperature <= 0.0f;
  Scale scale(top, temperature > 0.0f ? temperature : 1.0f);
  f32 least = is_greedy || top == infinity() ? top : Scale::LOWEST;
  u64 through[N];
  WeightSum sum;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i % STEP == 0 && i >= vocab) break;
    sum.add(scale.share(values[i] >= least ? finite(values[i]) : -infinity()));
    through[i] = sum.total();
  }
  u64 point = is_greedy ? 0 : __umul64hi(noise, sum.total());
  int index = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i % STEP == 0 && i >= vocab) break;
    index += through[i] <= point;
  }

  Kept kept = {0, is_greedy ? weight_of(scale, top) : sum.total()};
  if constexpr (JOB == FILTER) {
    f32* out = call.floats + number * vocab;
    bool is_full = false;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool is_kept = values[i] >= least && !is_full;
      is_full |= is_kept && is_greedy;
      if (i < vocab) out[i] = is_kept ? scale.filtered(values[i], kept.mass) : Scale::dropped();
    }
  } else if constexpr (JOB == RAW_LOGPROBS) {
    if (scale.temperature != 1.0f || is_greedy) {
      Scale raw(top, 1.0f);
      Prefix prefix(raw.all());
      kept.mass = 0;
#pragma unroll 1
      for (int i = 0; i < vocab; ++i) kept.mass += weight_of(raw, prefix.mask(to_f32(source[i]), i));
    }
  }
  if constexpr (JOB != FILTER) {
    call.set_token<JOB, false>(number, key_of(JOB == TOKENS ? top : to_f32(source[index]), index), scale, kept);
  }
}

}  // namespace ks::sampling
