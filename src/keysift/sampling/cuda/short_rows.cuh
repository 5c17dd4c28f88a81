// Sampling from small vocabularies, with many rows to a block. It gives the tokens that `sample_rows` gives.
#pragma once
#include "sampling/cuda/short_tokens.cuh"

namespace ks::sampling {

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

// A row's lanes branch alike. Without `FILTERS`, top-k, top-p and min-p are off.
template <class T, class Scale, int JOB, int OVER, class Stage, bool FILTERS>
__global__ void __launch_bounds__(MAX_SHORT_THREADS) sample_short_rows(const __grid_constant__ SampleArguments call) {
  const ShortTokens tokens(call);
  const Lanes& lanes = tokens.lanes;
  const int vocab = tokens.vocab, first = tokens.first;
  const i64 number = tokens.number;
  if (number >= call.rows) return;
  auto set_nothing = [&] { call.set_nothing<Scale, JOB, Stage::IS_STAGED>(number, lanes.rank, lanes.size); };
  Request request(number);
  pdl_wait();
  if constexpr (Stage::IS_STAGED) request.locate(call);
  if (!request.exists) return set_nothing();

  u64 parameters[PARAMETERS] = {0, 0, 0, __float_as_uint(1.0f)};
  constexpr int OF_FILTERS = FILTERS ? 1 << TOP_K | 1 << TOP_P | 1 << MIN_P : 0;
  read_parameters<1 << SEED | 1 << OFFSET | 1 << TEMPERATURE | OF_FILTERS>(call, request, parameters);
  f32 top = tokens.load<T, Stage>(call, request);
  if (top < Scale::LOWEST) return set_nothing();

  Filters filters(parameters, vocab);
  ShortRow<Scale> row = tokens.row(Scale(top, filters.temperature));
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
      bool shares_search = lanes.size >= 4 && lanes.size <= WARP && call.items > 8;
      token = shares_search ? row.token_by_all_lanes(pool, point) : row.token_at(pool, point);
    }
  }

  if constexpr (JOB == FILTER) {
    Prefix prefix(kept.threshold);
    for (int at = lanes.rank; at < vocab; at += lanes.size) {
      f32 value = tokens.at[at], *out = call.floats + number * vocab;
      out[at] = prefix.holds(value, at) ? row.scale.filtered(value, kept.mass) : Scale::dropped();
    }
  } else {
    Scale scale = row.scale;
    if constexpr (JOB == RAW_LOGPROBS) row.scale = Scale(top, 1.0f), kept.mass = row.pool(scale.all()).total;
    if (token) call.set_token<JOB, Stage::IS_STAGED>(number, token, scale, kept);
  }
}

}  // namespace ks::sampling
