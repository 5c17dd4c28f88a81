// Sampling from small vocabularies, with many rows to a block. It gives the tokens that `sample_rows` gives.
#pragma once
#include "cuda/include/sync.cuh"
#include "sampling/cuda/edits.cuh"
#include "sampling/cuda/row.cuh"
#include "sampling/cuda/short_row.cuh"
#include "sampling/tuning.py.cuh"

namespace ks::sampling {

// Applies the edits to a row in shared memory, where each lane takes the tokens that it has loaded.
template <class Stage>
__device__ __forceinline__ void edit_tokens(
    const SampleArguments& call, const Request& request, const u64* parameters, const Lanes& lanes, f32* tokens) {
  const StageArguments& stage = call.stage;
  Edits<Stage> edits;
  edits.locate(stage, request);
  edits.set_penalties(parameters);
  int biases = Stage::HAS_LISTS ? bias_length(stage, request.slot) : 0;
#pragma unroll 2
  for (int at = lanes.rank; at < call.vocab; at += lanes.size) {
    f32 x = Stage::HAS_MASK && !edits.allowed.has(at) ? -infinity() : tokens[at], bias = no_bias();
    i64 count = edits.count(at) + (Stage::HAS_LISTS ? edits.times_drafted(stage.drafts, at) : 0);
#pragma unroll 1
    for (int entry = biases - 1; entry >= 0; --entry) {
      if (stage.bias_ids.integer(request.slot, entry) == at) bias = stage.bias_values.row<f32>(request.slot)[entry];
    }
    tokens[at] = fmaxf(edits.apply(x, bias, count, edits.prompt.has(at)), -infinity());
  }
}

// Draws as `draw_by_rejection` does, with the same random numbers. Every lane gets the token.
template <class Scale, class Random>
__device__ __forceinline__ SortKey draw_from_pools(
    const ShortRow<Scale>& row, SortKey threshold, u64 needed, Random random) {
  for (u32 attempt = 0;;) {
    auto pool = row.pool(threshold);
    do {
      SortKey token = row.lanes.reduce(row.token_at(pool, __umul64hi(random(attempt), pool.total)), Max());
      if (token < threshold) continue;
      if (!needed || row.pool(token + 1).total < needed) return token;
      threshold = token + 1;
    } while (++attempt % ATTEMPTS_PER_POOL);
  }
}

// A row's lanes load it striped and then read it blocked; `items` is odd, so neither has bank conflicts. They branch
// alike, and no other thread touches their part of shared memory. Without `FILTERS`, top-k, top-p and min-p are off.
template <class T, class Scale, int JOB, int OVER, class Stage, bool FILTERS>
__global__ void __launch_bounds__(MAX_SHORT_THREADS) sample_short_rows(const __grid_constant__ SampleArguments call) {
  constexpr int LOADS = 8;
  const Lanes lanes = {int(call.lanes)};
  const int vocab = int(call.vocab), items = int(call.items);
  i64 number = ((i64(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x) >> (31 - __clz(lanes.size));
  if (number >= call.rows) return;
  f32* tokens = dynamic_shared<f32>() + (threadIdx.x - lanes.rank) * items;
  auto set_nothing = [&] { call.set_nothing<Scale, JOB, Stage::IS_STAGED>(number, lanes.rank, lanes.size); };
  Request request(number);
  pdl_wait();
  if constexpr (Stage::IS_STAGED) request.locate(call);
  if (!request.exists) return set_nothing();

  u64 parameters[PARAMETERS] = {0, 0, 0, __float_as_uint(1.0f)};
  constexpr int OF_FILTERS = FILTERS ? 1 << TOP_K | 1 << TOP_P | 1 << MIN_P : 0;
  constexpr int OF_PENALTIES = Stage::CHANGES_VALUES ? 1 << REPETITION | 1 << FREQUENCY | 1 << PRESENCE : 0;
  read_parameters<1 << SEED | 1 << OFFSET | 1 << TEMPERATURE | OF_FILTERS | OF_PENALTIES>(call, request, parameters);
  const T* source = call.row<T>(request.row);
  f32 top = -infinity();
#pragma unroll 1
  for (int start = lanes.rank; start < vocab; start += LOADS * lanes.size) {
    T loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) loaded[i] = source[min(start + i * lanes.size, vocab - 1)];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      f32 value = fmaxf(to_f32(loaded[i]), -infinity());
      top = fmaxf(top, value);
      if (int at = start + i * lanes.size; at < vocab) tokens[at] = value;
    }
  }
  if constexpr (Stage::EDITS) {
    edit_tokens<Stage>(call, request, parameters, lanes, tokens);
    top = -infinity();
    for (int at = lanes.rank; at < vocab; at += lanes.size) top = fmaxf(top, tokens[at]);
  }
  lanes.sync();
  top = number_of(lanes.reduce(ordered_number(top), Max()));
  if (top < Scale::LOWEST) return set_nothing();

  Filters filters(parameters, vocab);
  int first = lanes.rank * items;
  ShortRow<Scale> row = {lanes, Scale(top, filters.temperature), tokens + first, first, min(items, vocab - first)};
  auto random = [&](u32 attempt) { return random_word(call, request, parameters, attempt); };
  Kept kept = {row.scale.all()};
  SortKey token = 0;  // Only the thread that will write the token gets it.
  if (filters.top_k == 1) {
    int best = vocab;
    for (int i = row.count - 1; i >= 0; --i) best = row.own[i] == top ? first + i : best;
    kept = {lanes.reduce(key_of(top, best), Max()), weight_of(row.scale, top)};
    if (lanes.rank == 0) token = kept.threshold;
  } else if constexpr (FILTERS) {
    SortKey least = filters.least(row.scale), top_k = OVER == OVER_TOP_K_AND_MIN_P ? least : kept.threshold;
    if (filters.top_k) top_k = row.select(false, filters.top_k, top_k);
    u64 needed = 0;
    SortKey whole = OVER == OVER_ALL ? kept.threshold : top_k;
    if (filters.top_p < 1.0f) needed = mass_needed(filters.top_p, row.pool(whole).total);
    kept.threshold = max(top_k, least);
    bool is_short = filters.top_k && filters.top_k <= MAX_SORTED_K;
    if (JOB != FILTER && !is_short) token = draw_from_pools(row, kept.threshold, needed, random);
    if (is_short || JOB == FILTER || JOB == FILTERED_LOGPROBS) {
      if (needed) kept.threshold = row.select(true, needed, kept.threshold);
      kept.mass = row.pool(kept.threshold).total;
    }
    if (JOB != FILTER && is_short) token = row.select(true, __umul64hi(random(0), kept.mass) + 1, kept.threshold);
    if (lanes.rank) token = 0;
  } else {
    auto pool = row.pool(kept.threshold);
    kept.mass = pool.total;
    if constexpr (JOB != FILTER) {
      u64 point = __umul64hi(random(0), pool.total);
      bool shares_search = lanes.size >= 4 && lanes.size <= WARP && items > 8;
      token = shares_search ? row.token_by_all_lanes(pool, point) : row.token_at(pool, point);
    }
  }

  if constexpr (JOB == FILTER) {
    Prefix prefix(kept.threshold);
    for (int at = lanes.rank; at < vocab; at += lanes.size) {
      f32 value = tokens[at], *out = call.floats + number * vocab;
      out[at] = prefix.holds(value, at) ? row.scale.filtered(value, kept.mass) : Scale::dropped();
    }
  } else {
    Scale scale = row.scale;
    if constexpr (JOB == RAW_LOGPROBS) row.scale = Scale(top, 1.0f), kept.mass = row.pool(scale.all()).total;
    if (token) call.set_token<JOB, Stage::IS_STAGED>(number, token, scale, kept);
  }
}

}  // namespace ks::sampling
