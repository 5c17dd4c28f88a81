// The one sampling kernel. A team of blocks takes each row; rows share nothing, and no workspace is needed.
#pragma once
#include "sampling/bound.cuh"
#include "sampling/call.cuh"
#include "sampling/rejection.cuh"
#include "sampling/shortlist.cuh"

// The summary follows this in shared memory. cuda.py knows its size.
struct alignas(16) Shared {
  union {
    BoundScratch bound;
    Histogram histogram;
    Rank candidates[CANDIDATES];
  };
  u32 cursors[BINS];
  Mailroom mail;
  Noticeboard board;
  u64 parameters[PARAMETERS];
  u32 counts[2];
};
static_assert(sizeof(Shared) == 33152);

template <class T, class Scale>
__device__ __forceinline__ void write_filtered(
    const Team& team, const Row<T>& row, const Scale& scale, Kept kept, f32* out) {
  Prefix prefix(kept.cut);
#pragma unroll 4
  for (int at = team.rank * THREADS + threadIdx.x; at < row.length; at += team.size * THREADS) {
    f32 value = row.token(at);
    bool is_kept = prefix.holds(value, at);
    if constexpr (is_same<Scale, LogitScale>) {
      out[at] = !is_kept ? -infinity() : value == infinity() ? value : value / scale.temperature;
    } else {
      out[at] = is_kept ? scale.share(finite(value)) * FULL_WEIGHT / f32(kept.mass) : 0.0f;
    }
  }
}

// What top-p and the cut of min-p, `least`, leave of a prefix of any length.
template <class T, class Scale>
__device__ __forceinline__ Rank cut_exactly(
    Team& team, const Summary<T>& summary, const Scale& scale, Rank top_k, f32 top_p, Rank least, Shared& shared) {
  Rank low = max(top_k, least);
  if (top_p == 1.0f) return low;
  u64 needed = mass_needed(top_p, Pool<T, Scale>(team, summary.row, scale, top_k, shared.board).total());
  // Tokens this light cannot fill the share that top-p drops, however many there are.
  low = max(low, scale.at_least((1.0 - top_p) / (4.0 * summary.row.length)));
  Rank high = rank_of(scale.top, 0);
  return find_cut(team, summary, Mass<Scale>{scale}, needed, low, high, shared.histogram, shared.board);
}

// All threads of a team take the same branches: each depends only on what they have exchanged.
template <class T, class Scale, Job JOB>
__global__ void __launch_bounds__(THREADS, 2) sample_rows(const __grid_constant__ Call call) {
  Shared& shared = *dynamic_shared<Shared>();
  uint4* spare = reinterpret_cast<uint4*>(&shared + 1);
  i64 number = i64(blockIdx.y) * gridDim.x + (blockIdx.x >> (31 - __clz(cluster_size())));
  if (number >= call.rows) return;
  Team team(shared.mail);
  reinterpret_cast<u64*>(shared.bound.histograms)[threadIdx.x] = 0;
  if (threadIdx.x < COARSE_GROUPS) shared.bound.coarse_tops[threadIdx.x] = 0;
  reinterpret_cast<u64*>(shared.cursors)[threadIdx.x] = 0;
  if (threadIdx.x < 2) shared.counts[threadIdx.x] = 0;
  Row<T> row(static_cast<const T*>(call.values) + number * call.stride, int(call.vocab));
  Summary<T> summary(row, team, spare, int(call.batches));
  ParameterReader reader(call, number);
  team.assemble();

  await_previous_kernel();
  reader.load();
  GroupTops groups = summary.survey();
  offer_groups(summary.own_top, shared.bound);
  reader.publish(shared.parameters);
  __syncthreads();
  Filters filters(shared.parameters, row.length);
  auto [top, top_k] = find_bounds<T>(team, summary.own_top, groups, filters.top_k, shared.bound);
  Scale scale(top, filters.temperature), raw_scale(top, 1.0f);
  bool is_first = team.rank == 0 && threadIdx.x == 0;
  if (top < Scale::LOWEST) {
    if constexpr (JOB == FILTER) write_filtered(team, row, scale, {scale.all(), 0}, call.floats + number * row.length);
    if (JOB != FILTER && is_first) call.set_token(number, call.fallback);
    if (JOB != FILTER && JOB != TOKENS && is_first) call.floats[number] = -infinity();
    return;
  }

  Kept kept = {};
  u64 raw_mass = 0;
  if constexpr (JOB == RAW_LOGPROBS) raw_mass = Pool<T, Scale>(team, row, raw_scale, scale.all(), shared.board).total();
  Rank least = filters.min_p > 0.0f ? max(scale.all(), scale.at_least(filters.min_p)) : scale.all();
  auto random = [&](u32 attempt) {
    u32 stream = call.per_row >> SEED & 1 ? 0 : u32(number);
    return philox(shared.parameters[SEED], shared.parameters[OFFSET], stream, attempt);
  };

  // The quick bound on top-k usually lets a shortlist be gathered. If not, top-k is cut exactly.
  top_k = max(top_k, scale.all());
  bool is_short = filters.top_k && filters.top_k <= SHORTLIST;
  int room = min(3 * filters.top_k + THREADS, CANDIDATES), listed = 0;
#pragma unroll 1
  for (int exact = 0; filters.top_k; ++exact) {
    if (is_short) listed = gather(team, summary, top_k, room, shared.candidates, shared.counts[exact]);
    if (exact || (is_short && listed <= room)) break;
    Rank low = top_k + (LAST_INDEX + 1 - row.length);
    top_k = find_cut(team, summary, Count(), filters.top_k, low, rank_of(top, 0), shared.histogram, shared.board);
  }

  Rank token = 0;  // In the one thread that will write it.
  if (is_short) {
    if (team.rank == 0) {
      Rank *sorted = shared.candidates, *other = reinterpret_cast<Rank*>(spare);
      if (listed <= FEW) {
        sort_few(shared.candidates, listed, other);
        sorted = other;
      } else {
        sort_best(sorted, listed, filters.top_k, scale, value_of(top_k), other, shared.cursors, shared.board);
      }
      if (int count = min(listed, filters.top_k); Shortlist::takes_part(count)) {
        u64 noise = random(0);
        Shortlist list(sorted, count, scale, shared.board);
        kept = list.filter(filters.top_p, least, shared.board);
        token = list.token_at(__umul64hi(noise, kept.mass));
      }
    }
    if constexpr (JOB == FILTER) kept = {team.broadcast(kept.cut), team.broadcast(kept.mass)};
  } else {
    if constexpr (JOB != FILTER) {
      token = draw_by_rejection(team, summary, scale, top_k, filters.top_p, least, random, shared.board);
      if (!is_first) token = 0;
    }
    if constexpr (JOB == FILTER || JOB == FILTERED_LOGPROBS) {
      kept.cut = cut_exactly(team, summary, scale, top_k, filters.top_p, least, shared);
      if (JOB != FILTER || is_same<Scale, ProbabilityScale>) kept.mass = mass_of(team, summary, scale, kept.cut);
    }
  }

  if constexpr (JOB == FILTER) {
    write_filtered(team, row, scale, kept, call.floats + number * row.length);
  } else if (token) {
    call.set_token(number, index_of(token));
    if constexpr (JOB == RAW_LOGPROBS) call.floats[number] = raw_scale.log_probability(value_of(token), raw_mass);
    if constexpr (JOB == FILTERED_LOGPROBS) call.floats[number] = scale.log_probability(value_of(token), kept.mass);
  }
}
