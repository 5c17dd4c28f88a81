// The drawn token's logprob and rank, and the top logprobs of its row. It follows the draw by programmatic dependent
// launch, and ranks its row while the draw still runs: the draw lets it start only once the inputs are ready.
#pragma once
#include "sampling/cuda/rejection.cuh"
#include "sampling/cuda/short_tokens.cuh"
#include "sampling/cuda/top_k.cuh"

namespace ks::sampling {

struct ScoreArguments {
  KS_FIELDS(sampling, ScoreArguments)

  // Writes one of the top logprobs, or padding if the key is zero or does not reach the threshold.
  __device__ void set_entry(i64 number, int at, SortKey key, const LogitScale& scale, Kept kept) const {
    bool is_kept = key && key >= kept.threshold;
    store_index(top_tokens, sample.token_bytes, number * top_count + at, is_kept ? index_of(key) : -1);
    top_logprobs[number * top_count + at] = is_kept ? scale.log_probability(value_of(key), kept.mass) : -infinity();
  }

  // A block writes them all from `count` sorted tokens.
  __device__ void set_top(i64 number, const SortKey* sorted, int count, const LogitScale& scale, Kept kept) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < top_count; at += THREADS) {
      set_entry(number, at, at < count ? sorted[at] : 0, scale, kept);
    }
  }

  __device__ void set_drawn(i64 number, f32 logprob, i64 rank) const {
    sample.floats[number] = logprob;
    if (ranks) store_index(ranks, sample.token_bytes, number, rank);
  }
};

// Branches are the same in all of a cluster's threads, as in `sample_rows`, and the first block writes all outputs.
template <class T, class Stage>
__global__ void __launch_bounds__(THREADS, BLOCKS_FOR<Stage>)
score_rows(const __grid_constant__ ScoreArguments score) {
  using Row = RowOf<T, Stage>;
  const SampleArguments& call = score.sample;
  SharedStorage& shared = *dynamic_shared<SharedStorage>();
  i64 number = draw_number();
  if (number >= call.rows) return;
  Cluster cluster(shared.exchange);
  shared.clear<Stage>();
  Request request(number);
  request.locate(call);
  Row row = row_of<T>(call, request, shared.edits<Stage>());
  ChunkMaxima<Row> maxima(row, cluster, shared.spare<Stage>(), int(call.batches));
  cluster.wait_until_ready();
  auto set_nothing = [&] {
    pdl_wait();
    if (cluster.block_rank) return;
    score.set_top(number, nullptr, 0, LogitScale(0.0f, 1.0f), {});
    if (threadIdx.x == 0) score.set_drawn(number, -infinity(), 0);
  };
  if (!request.exists) return set_nothing();

  if constexpr (Stage::EDITS) {
    ParameterReader reader(call, request, threadIdx.x);
    reader.load();
    shared.edits<Stage>().fill(call, request, reader, shared.parameters);
  }
  GroupMaxima groups = maxima.build();
  shared.bound.offer(maxima.own_max);
  __syncthreads();
  int k = min(int(score.top_count), row.length);
  Bounds bounds = find_bounds<Row>(cluster, maxima.own_max, groups, k, shared.bound);
  if (bounds.top < LogitScale::LOWEST) return set_nothing();
  LogitScale scale(bounds.top, 1.0f);
  Kept kept = {scale.all()};
  if (!score.is_filtered) kept.mass = Pool<Row, LogitScale>(cluster, row, scale, scale.all(), shared.scratch).total();
  SortKey bound = max(bounds.top_k, scale.all());
  int listed = find_top_k(cluster, maxima, k, bounds.top, bound, shared);

  pdl_wait();
  Outcome outcome = call.stage.outcomes[number];
  if (score.is_filtered) kept = outcome.kept, scale = LogitScale(bounds.top, outcome.temperature);
  f32 drawn = outcome.token < 0 ? -infinity() : row.token(outcome.token);
  u64 rank = 0;
  if (score.ranks && outcome.token >= 0) {
    Prefix prefix(max(threshold_at(drawn), score.is_filtered ? kept.threshold : 0));
    u32 own = 0;
    maxima.visit(prefix.value, [&](const auto& values, int first) {
#pragma unroll
      for (f32 value : values.at) own += prefix.holds(value, first++);
    });
    rank = cluster.sum(own);
  }
  if (cluster.block_rank) return;
  __syncthreads();  // The sort overwrites the chunk maxima.
  SortKey* spare = reinterpret_cast<SortKey*>(shared.spare<Stage>());
  const SortKey* sorted =
      sort_candidates(shared.candidates, listed, k, scale, value_of(bound), spare, shared.cursors, shared.scratch);
  score.set_top(number, sorted, min(listed, k), scale, kept);
  if (threadIdx.x == THREADS - 1) {
    score.set_drawn(number, outcome.token < 0 ? drawn : scale.log_probability(drawn, kept.mass), rank);
  }
}

// Does the same for short rows, by selection sort.
template <class T, class Stage>
__global__ void __launch_bounds__(MAX_SHORT_THREADS) score_short_rows(const __grid_constant__ ScoreArguments score) {
  const SampleArguments& call = score.sample;
  const ShortTokens tokens(call);
  const Lanes& lanes = tokens.lanes;
  const i64 number = tokens.number;
  if (number >= call.rows) return;
  pdl_wait();
  Request request(number);
  request.locate(call);
  Outcome outcome = call.stage.outcomes[number];
  f32 top = request.exists ? tokens.load<T, Stage>(call, request) : -infinity();
  ShortRow<LogitScale> row = tokens.row(LogitScale(top, score.is_filtered ? outcome.temperature : 1.0f));
  const bool has_weight = top >= LogitScale::LOWEST;
  Kept kept = outcome.kept;
  if (!score.is_filtered && has_weight) kept = {row.scale.all(), row.pool(row.scale.all()).total};

  SortKey previous = has_weight ? ~0ull : 0;
#pragma unroll 1
  for (int at = 0; at < score.top_count; ++at) {
    if (previous) previous = row.best_below(previous);
    if (previous < row.scale.all()) previous = 0;
    if (lanes.rank == at % lanes.size) score.set_entry(number, at, previous, row.scale, kept);
  }
  f32 drawn = outcome.token < 0 ? -infinity() : tokens.at[outcome.token];
  u32 rank = 0;
  if (score.ranks && outcome.token >= 0) {
    Prefix prefix(max(threshold_at(drawn), score.is_filtered ? kept.threshold : 0));
#pragma unroll 1
    for (int i = 0; i < row.count; ++i) rank += prefix.holds(row.own[i], row.first + i);
    rank = lanes.reduce(rank, Plus());
  }
  if (lanes.rank) return;
  score.set_drawn(number, outcome.token < 0 ? drawn : row.scale.log_probability(drawn, kept.mass), rank);
}

}  // namespace ks::sampling
