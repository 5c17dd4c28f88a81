// Top-k, top-p (nucleus) and min-p sampling in one kernel. A thread block cluster takes each row, so rows share
// nothing and no workspace is needed.
#pragma once
#include "cuda/include/philox.cuh"
#include "sampling/cuda/bound.cuh"
#include "sampling/cuda/candidates.cuh"
#include "sampling/cuda/parameters.cuh"
#include "sampling/cuda/rejection.cuh"
#include "sampling/cuda/thresholds.cuh"
#include "sampling/ops.py.cuh"

namespace ks::sampling {

// The chunk maxima follow this in shared memory.
struct alignas(16) SharedStorage {
  union {
    BoundScratch bound;
    Histogram histogram;
    SortKey candidates[MAX_CANDIDATES];
  };
  u32 cursors[BUCKETS];
  DsmemExchange exchange;
  BlockScratch scratch;
  u64 parameters[PARAMETERS];
  u32 counts[2];
};
static_assert(sizeof(SharedStorage) == SHARED_STORAGE_BYTES && sizeof(SortKey) == 8, "planner.py counts on these");

template <class T, class Scale>
__device__ __forceinline__ void write_filtered(
    const Cluster& cluster, const Row<T>& row, const Scale& scale, Kept kept, f32* out) {
  Prefix prefix(kept.threshold);
#pragma unroll 4
  for (int at = cluster.block_rank * THREADS + threadIdx.x; at < row.length; at += cluster.size * THREADS) {
    f32 value = row.token(at);
    bool is_kept = prefix.holds(value, at);
    if constexpr (is_same<Scale, LogitScale>) {
      out[at] = !is_kept ? -infinity() : value == infinity() ? value : value / scale.temperature;
    } else {
      out[at] = is_kept ? scale.share(finite(value)) * FULL_WEIGHT / f32(kept.mass) : 0.0f;
    }
  }
}

// Returns the threshold of what top-p and min-p's threshold, `least`, leave of a prefix of any length.
template <class T, class Scale>
__device__ __forceinline__ SortKey exact_threshold(
    Cluster& cluster, const ChunkMaxima<T>& maxima, const Scale& scale, SortKey top_k, f32 top_p, SortKey least,
    SharedStorage& shared) {
  SortKey low = max(top_k, least);
  if (top_p == 1.0f) return low;
  u64 needed = mass_needed(top_p, Pool<T, Scale>(cluster, maxima.row, scale, top_k, shared.scratch).total());
  // Tokens this light cannot fill the share that top-p drops, however many there are.
  low = max(low, scale.at_least((1.0 - top_p) / (4.0 * maxima.row.length)));
  SortKey high = key_of(scale.top, 0);
  return find_threshold(cluster, maxima, ByMass<Scale>{scale}, needed, low, high, shared.histogram, shared.scratch);
}

// All threads of a cluster take the same branches, because each depends only on what they have exchanged. So they meet
// at every barrier and exchange, one of which lies between any two uses of the union. Each output has one writer.
template <class T, class Scale, int JOB>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
sample_rows(const __grid_constant__ SampleArguments call) {
  SharedStorage& shared = *dynamic_shared<SharedStorage>();
  uint4* spare = reinterpret_cast<uint4*>(&shared + 1);
  i64 number = i64(blockIdx.y) * gridDim.x + (blockIdx.x >> (31 - __clz(cluster_size())));
  if (number >= call.rows) return;
  Cluster cluster(shared.exchange);
  shared.bound.clear();
  static_assert(sizeof(shared.cursors) == THREADS * sizeof(u64));
  reinterpret_cast<u64*>(shared.cursors)[threadIdx.x] = 0;
  if (threadIdx.x < 2) shared.counts[threadIdx.x] = 0;
  Row<T> row(static_cast<const T*>(call.values) + number * call.stride, int(call.vocab));
  ChunkMaxima<T> maxima(row, cluster, spare, int(call.batches));
  ParameterReader reader(call, number);
  cluster.wait_until_ready();

  pdl_wait();
  reader.load();
  GroupMaxima groups = maxima.build();
  shared.bound.offer(maxima.own_max);
  reader.publish(shared.parameters);
  __syncthreads();
  Filters filters(shared.parameters, row.length);
  auto [top, top_k] = find_bounds<T>(cluster, maxima.own_max, groups, filters.top_k, shared.bound);
  Scale scale(top, filters.temperature), raw_scale(top, 1.0f);
  bool is_first = cluster.block_rank == 0 && threadIdx.x == 0;
  if (top < Scale::LOWEST) {
    if constexpr (JOB == FILTER) {
      write_filtered(cluster, row, scale, {scale.all(), 0}, call.floats + number * row.length);
    }
    if (JOB != FILTER && is_first) call.set_token(number, call.default_token);
    if (JOB != FILTER && JOB != TOKENS && is_first) call.floats[number] = -infinity();
    return;
  }

  Kept kept = {};
  u64 raw_mass = 0;
  if constexpr (JOB == RAW_LOGPROBS) {
    raw_mass = Pool<T, Scale>(cluster, row, raw_scale, scale.all(), shared.scratch).total();
  }
  SortKey least = filters.min_p > 0.0f ? max(scale.all(), scale.at_least(filters.min_p)) : scale.all();
  auto random = [&](u32 attempt) {
    u32 stream = call.is_per_row >> SEED & 1 ? 0 : u32(number);
    return philox(shared.parameters[SEED], shared.parameters[OFFSET], stream, attempt);
  };

  // The quick bound on top-k usually leaves few enough candidates. If not, the exact threshold is found.
  top_k = max(top_k, scale.all());
  bool is_short = filters.top_k && filters.top_k <= MAX_SORTED_K;
  int room = min(3 * filters.top_k + THREADS, MAX_CANDIDATES), listed = 0;
#pragma unroll 1
  for (int exact = 0; filters.top_k; ++exact) {
    if (is_short) listed = gather_candidates(cluster, maxima, top_k, room, shared.candidates, shared.counts[exact]);
    if (exact || (is_short && listed <= room)) break;
    SortKey low = top_k + (LAST_INDEX + 1 - row.length), high = key_of(top, 0);
    top_k = find_threshold(cluster, maxima, ByCount(), filters.top_k, low, high, shared.histogram, shared.scratch);
  }

  SortKey token = 0;  // Only the thread that will write the token gets it.
  if (is_short) {
    if (cluster.block_rank == 0) {
      const SortKey* sorted = sort_candidates(shared.candidates, listed, filters.top_k, scale, value_of(top_k),
                                              reinterpret_cast<SortKey*>(spare), shared.cursors, shared.scratch);
      if (int count = min(listed, filters.top_k); Candidates::takes_part(count)) {
        u64 noise = random(0);
        Candidates list(sorted, count, scale, shared.scratch);
        kept = list.filter(filters.top_p, least, shared.scratch);
        token = list.token_at(__umul64hi(noise, kept.mass));
      }
    }
    if constexpr (JOB == FILTER) kept = {cluster.broadcast(kept.threshold), cluster.broadcast(kept.mass)};
  } else {
    if constexpr (JOB != FILTER) {
      token = draw_by_rejection(cluster, maxima, scale, top_k, filters.top_p, least, random, shared.scratch);
      if (!is_first) token = 0;
    }
    if constexpr (JOB == FILTER || JOB == FILTERED_LOGPROBS) {
      kept.threshold = exact_threshold(cluster, maxima, scale, top_k, filters.top_p, least, shared);
      if (JOB != FILTER || is_same<Scale, ProbabilityScale>) {
        kept.mass = mass_of(cluster, maxima, scale, kept.threshold);
      }
    }
  }

  if constexpr (JOB == FILTER) {
    write_filtered(cluster, row, scale, kept, call.floats + number * row.length);
  } else if (token) {
    call.set_token(number, index_of(token));
    if constexpr (JOB == RAW_LOGPROBS) call.floats[number] = raw_scale.log_probability(value_of(token), raw_mass);
    if constexpr (JOB == FILTERED_LOGPROBS) call.floats[number] = scale.log_probability(value_of(token), kept.mass);
  }
}

}  // namespace ks::sampling
