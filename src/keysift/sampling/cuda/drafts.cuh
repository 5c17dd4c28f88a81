// Speculative sampling. `sample_rows` has drawn at every position at once; this kernel judges each draft against the
// distribution that it came from. cpu/drafts.py is its twin.
#pragma once
#include "sampling/cuda/rejection.cuh"
#include "sampling/cuda/short_tokens.cuh"
#include "sampling/cuda/top_k.cuh"

namespace ks::sampling {

// A distribution is a prefix of a row, weighed by a scale. `factor` turns a share into a probability.
template <class Scale> struct Distribution {
  Scale scale;
  Prefix prefix;
  f32 factor;

  __device__ Distribution(const Scale& scale, Kept kept)
      : scale(scale), prefix(kept.threshold), factor(kept.mass ? FULL_WEIGHT / f32(kept.mass) : 0.0f) {}
  __device__ f32 operator()(f32 x, int at) const {
    return prefix.holds(x, at) ? scale.share(finite(x)) * factor : 0.0f;
  }
};

// Accepts a draft, whose logit is `x` and whose value for the drafter is `y`, with the probability p / q. A token that
// is too light for the plain draw has a probability of 0 here too.
template <class DraftScale>
__device__ __forceinline__ bool accepts(
    const Distribution<LogitScale>& p, const Distribution<DraftScale>& q, f32 x, f32 y, int draft, u64 noise) {
  f32 of_target = x == x && weight_of(p.scale, x) ? p(x, draft) : 0.0f;
  return f64(noise >> 11) * 0x1p-53 * f64(q(y, draft)) < f64(of_target);
}

// Returns the draft that a position judges, which is no token if there is none.
__device__ __forceinline__ u64 draft_at(const StageArguments& stage, const Request& request) {
  return request.exists && request.has_next ? stage.drafts.integer(request.number, request.position) : -1;
}

// A row of max(p - q, 0), for the target's distribution p and the drafter's q.
template <class Target, class Q, class DraftScale> struct ResidualRow : Target {
  using Target::WIDTH;
  Distribution<LogitScale> p;
  Distribution<DraftScale> q;
  const Q* drafted;

  __device__ f32 residual(f32 x, f32 y, int at) const { return fmaxf(p(x, at) - q(y, at), 0.0f); }
  __device__ f32 token(int index) const { return residual(Target::token(index), to_f32(drafted[index]), index); }

  __device__ __forceinline__ ComputedTokens<WIDTH> decode(const typename Target::Vector& loaded, int number) const {
    auto tokens = Target::decode(loaded, number);
    if (!(tokens.largest() >= p.prefix.value)) return {};
    auto values = tokens.values();
    int first = this->first_index(number);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) values.at[j] = residual(values.at[j], to_f32(drafted[first + j]), first + j);
    return {values};
  }
};

template <class Q>
__device__ __forceinline__ f32 largest_of(Cluster& cluster, const Row<Q>& row, uint4* spare, int batches) {
  ChunkMaxima<Row<Q>> maxima(row, cluster, spare, batches);
  maxima.build();
  const u64* words = cluster.all_gather(warp_reduce(ordered_number(maxima.own_max), Max()));
  u32 most = 0;
#pragma unroll 1
  for (int at = lane_index(); at < cluster.warps(); at += WARP) most = max(most, u32(words[at]));
  return number_of(warp_reduce(most, Max()));
}

// A cluster judges each draft, and changes the outcome's token to the draft or to its replacement. It weighs the
// drafter's row while the draw still runs, as `score_rows` does. The other blocks read only fields that stay.
template <class T, class Stage, class Q, class DraftScale>
__global__ void __launch_bounds__(THREADS, BLOCKS_FOR<Stage>)
judge_drafts(const __grid_constant__ SampleArguments call) {
  SharedStorage& shared = *dynamic_shared<SharedStorage>();
  const StageArguments& stage = call.stage;
  i64 number = draw_number();
  if (number >= call.rows) return;
  Cluster cluster(shared.exchange);
  shared.edits<Stage>().clear();
  Request request(number);
  request.locate(call);
  cluster.wait_until_ready();
  u64 draft = draft_at(stage, request);
  if (draft >= call.vocab) return pdl_wait();
  ParameterReader reader(call, request, threadIdx.x);
  reader.load();
  if constexpr (Stage::EDITS) shared.edits<Stage>().fill(call, request, reader, shared.parameters);
  else reader.publish(shared.parameters), __syncthreads();
  if (float_parameter(shared.parameters, TEMPERATURE) <= 0.0f) return pdl_wait();

  Row<Q> drafted(stage.draft_values.row<Q>(number - request.number), int(call.vocab));
  DraftScale draft_scale(largest_of(cluster, drafted, shared.spare<Stage>(), int(call.batches)), 1.0f);
  Kept of_drafter = {draft_scale.all(), 0};
  if (draft_scale.top >= DraftScale::LOWEST) {
    Pool<Row<Q>, DraftScale> pool(cluster, drafted, draft_scale, draft_scale.all(), shared.scratch);
    of_drafter.mass = pool.total();
  }
  auto target = row_of<T>(call, request, shared.edits<Stage>());
  f32 x = target.token(int(draft)), y = drafted.token(int(draft));
  u64 noise = random_word(call, request, shared.parameters, ACCEPTANCE_ATTEMPT);

  pdl_wait();
  Outcome& outcome = stage.outcomes[number];
  if (!outcome.kept.mass) return;
  ResidualRow<decltype(target), Q, DraftScale> residual = {
      target, {LogitScale(outcome.top, outcome.temperature), outcome.kept}, {draft_scale, of_drafter}, drafted.tokens};
  bool is_accepted = accepts(residual.p, residual.q, x, y, int(draft), noise);
  ProbabilityScale unscaled(0.5f, 1.0f);
#pragma unroll 1
  for (; !is_accepted; residual.q.factor = 0.0f) {  // If nothing is left of p, the second turn draws from p itself.
    Pool<decltype(residual), ProbabilityScale> pool(cluster, residual, unscaled, unscaled.all(), shared.scratch);
    if (!pool.total()) continue;
    noise = random_word(call, request, shared.parameters, ACCEPTANCE_ATTEMPT + 1);
    draft = index_of(pool.token_at(__umul64hi(noise, pool.total()), shared.scratch));
    break;
  }
  if (cluster.block_rank == 0 && threadIdx.x == 0) outcome.token = int(draft), outcome.replaces_draft = !is_accepted;
}

// Does the same for short rows. The residual takes the place of the drafter's row.
template <class T, class Stage, class Q, class DraftScale>
__global__ void __launch_bounds__(MAX_SHORT_THREADS) judge_short_drafts(const __grid_constant__ SampleArguments call) {
  const ShortTokens target(call), drafted(call, 1);
  const i64 number = target.number;
  if (number >= call.rows) return;
  pdl_wait();
  Request request(number);
  request.locate(call);
  u64 draft = draft_at(call.stage, request), parameters[PARAMETERS] = {};
  Outcome& outcome = call.stage.outcomes[number];
  if (draft >= call.vocab || !outcome.kept.mass) return;
  read_parameters<1 << SEED | 1 << OFFSET | 1 << TEMPERATURE>(call, request, parameters);
  if (float_parameter(parameters, TEMPERATURE) <= 0.0f) return;

  DraftScale draft_scale(drafted.load(call.stage.draft_values.row<Q>(number - request.number)), 1.0f);
  Kept of_drafter = {draft_scale.all(), 0};
  if (draft_scale.top >= DraftScale::LOWEST) of_drafter.mass = drafted.row(draft_scale).pool(draft_scale.all()).total;
  target.load<T, Stage>(call, request);
  Distribution<LogitScale> p(LogitScale(outcome.top, outcome.temperature), outcome.kept);
  Distribution<DraftScale> q(draft_scale, of_drafter);
  u64 noise = random_word(call, request, parameters, ACCEPTANCE_ATTEMPT);
  bool is_accepted = accepts(p, q, target.at[draft], drafted.at[draft], int(draft), noise);
  ShortRow<ProbabilityScale> residual = drafted.row(ProbabilityScale(0.5f, 1.0f));
  target.lanes.sync();
#pragma unroll 1
  for (; !is_accepted; q.factor = 0.0f) {
#pragma unroll 1
    for (int at = target.first; at < target.first + target.count; ++at) {
      drafted.at[at] = fmaxf(p(target.at[at], at) - q(drafted.at[at], at), 0.0f);
    }
    auto pool = residual.pool(residual.scale.all());
    if (!pool.total) continue;
    noise = random_word(call, request, parameters, ACCEPTANCE_ATTEMPT + 1);
    draft = index_of(target.lanes.reduce(residual.token_at(pool, __umul64hi(noise, pool.total)), Max()));
    break;
  }
  if (target.lanes.rank == 0) outcome.token = int(draft), outcome.replaces_draft = !is_accepted;
}

}  // namespace ks::sampling
