// Top-k, top-p (nucleus) and min-p sampling in one kernel. A thread block cluster takes each row, so rows share
// nothing.
#pragma once
#include "sampling/cuda/rejection.cuh"
#include "sampling/cuda/top_k.cuh"

namespace ks::sampling {

template <class Row, class Scale>
__device__ __forceinline__ void write_filtered(
    const Cluster& cluster, const Row& row, const Scale& scale, Kept kept, f32* out) {
  constexpr int LOADS = 2 * Row::LOADS;
  const int stride = cluster.size * THREADS;
  Prefix prefix(kept.threshold);
#pragma unroll 1
  for (int first = cluster.block_rank * THREADS + threadIdx.x; first < row.length; first += LOADS * stride) {
    f32 values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) values[i] = row.token(min(first + i * stride, row.length - 1));
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      int at = first + i * stride;
      if (at >= row.length) continue;
      out[at] = prefix.holds(values[i], at) ? scale.filtered(values[i], kept.mass) : Scale::dropped();
    }
  }
}

// All threads of a cluster take the same branches, because each depends only on what they have exchanged. So they meet
// at every barrier and exchange, one of which lies between any two uses of the union. Each output has one writer.
// FILTERS says what the host knows of all rows. Without the code that they cannot need, fewer registers spill.
template <class T, class Scale, int JOB, int OVER, class Stage, int FILTERS>
__global__ void __launch_bounds__(THREADS, BLOCKS_FOR<Stage>)
sample_rows(const __grid_constant__ SampleArguments call) {
  using Row = RowOf<T, Stage>;
  SharedStorage& shared = *dynamic_shared<SharedStorage>();
  i64 number = draw_number();
  if (number >= call.rows) return;
  Cluster cluster(shared.exchange);
  shared.clear<Stage>();
  Request request(number);
  if constexpr (Stage::IS_STAGED) {
    pdl_wait();
    if (call.stage.outcomes) pdl_launch_dependents();
    request.locate(call);
  }
  Row row = row_of<T>(call, request, shared.edits<Stage>());
  ChunkMaxima<Row> maxima(row, cluster, shared.spare<Stage>(), int(call.batches));
  ParameterReader reader(call, request, threadIdx.x);
  cluster.wait_until_ready();
  auto set_nothing = [&] {
    int rank = cluster.block_rank * THREADS + threadIdx.x;
    call.set_nothing<Scale, JOB, Stage::IS_STAGED>(number, rank, cluster.size * THREADS);
  };
  if (!request.exists) return set_nothing();

  if constexpr (!Stage::IS_STAGED) pdl_wait(), pdl_launch_dependents();
  reader.load();
  if constexpr (Stage::EDITS) shared.edits<Stage>().fill(call, request, reader, shared.parameters);
  GroupMaxima groups = maxima.build();
  shared.bound.offer(maxima.own_max);
  if constexpr (!Stage::EDITS) reader.publish(shared.parameters);
  __syncthreads();
  Filters filters(shared.parameters, row.length);
  const bool is_greedy = FILTERS == ONLY_TOP_P && filters.top_k;
  if (FILTERS == ONLY_TOP_P) filters.top_k = 0;
  Bounds bounds = find_bounds<Row>(cluster, maxima.own_max, groups, filters.top_k, shared.bound);
  if (bounds.top < Scale::LOWEST) return set_nothing();

  Scale scale(bounds.top, filters.temperature);
  auto mass_within = [&](const Scale& scale, SortKey threshold) {
    return Pool<Row, Scale>(cluster, row, scale, threshold, shared.scratch).total();
  };
  auto random = [&](u32 attempt) { return random_word(call, request, shared.parameters, attempt); };
  u64 raw_mass = 0, needed = 0;  // Top-p's mass stays zero until it is known.
  if constexpr (JOB == RAW_LOGPROBS) raw_mass = mass_within(Scale(bounds.top, 1.0f), scale.all());
  if constexpr (OVER == OVER_ALL) {
    if (filters.top_k && filters.top_p < 1.0f) needed = mass_needed(filters.top_p, mass_within(scale, scale.all()));
  }
  SortKey least = filters.least(scale);
  SortKey top_k = max(bounds.top_k, OVER == OVER_TOP_K_AND_MIN_P ? least : scale.all());
  int listed = find_top_k(cluster, maxima, filters.top_k, bounds.top, top_k, shared);

  Kept kept = {};
  SortKey token = 0;  // Only the thread that will write the token gets it.
  if (is_greedy) {
    kept = {key_of(bounds.top, first_of(cluster, maxima, bounds.top)), weight_of(scale, bounds.top)};
    if (cluster.block_rank == 0 && threadIdx.x == 0) token = kept.threshold;
  } else if (FILTERS == SORTED_TOP_K || (filters.top_k && filters.top_k <= MAX_SORTED_K)) {
    if (cluster.block_rank == 0) {
      SortKey* spare = reinterpret_cast<SortKey*>(shared.spare<Stage>());
      const SortKey* sorted = sort_candidates(
          shared.candidates, listed, filters.top_k, scale, value_of(top_k), spare, shared.cursors, shared.scratch);
      if (int count = min(listed, filters.top_k); Candidates::takes_part(count)) {
        u64 noise = random(0);
        Candidates list(sorted, count, scale, shared.scratch);
        if (!needed) needed = filters.top_p < 1.0f ? mass_needed(filters.top_p, list.total) : list.total + 1;
        kept = list.filter(needed, least, shared.scratch);
        token = list.token_at(__umul64hi(noise, kept.mass));
      }
    }
    if constexpr (JOB == FILTER) kept = {cluster.broadcast(kept.threshold), cluster.broadcast(kept.mass)};
  } else {
    if constexpr (JOB != FILTER) {
      token = draw_by_rejection(cluster, maxima, scale, top_k, filters.top_p, least, needed, random, shared.scratch);
      if (cluster.block_rank || threadIdx.x) token = 0;
    } else if (filters.top_p < 1.0f && !needed) {
      needed = mass_needed(filters.top_p, mass_within(scale, top_k));
    }
    if constexpr (JOB == FILTER || JOB == FILTERED_LOGPROBS) {
      kept.threshold = max(top_k, least);
      if (needed) {
        kept = find_nucleus<JOB == FILTER || Stage::IS_STAGED>(
            cluster, maxima, scale, filters.top_p, needed, kept.threshold, shared.histogram, shared.scratch);
      } else if (JOB != FILTER || is_same<Scale, ProbabilityScale>) {
        kept.mass = mass_of(cluster, maxima, scale, kept.threshold);
      }
    }
  }

  if constexpr (JOB == FILTER) {
    write_filtered(cluster, row, scale, kept, call.floats + number * row.length);
  } else if (token) {
    if constexpr (JOB == RAW_LOGPROBS) kept.mass = raw_mass;
    call.set_token<JOB, Stage::IS_STAGED>(number, token, scale, kept);
  }
}

}  // namespace ks::sampling
