// The one sampling kernel. A team of blocks takes each row; rows share nothing, and no workspace is needed.
#pragma once
#include "sampling/rejection.cuh"
#include "sampling/shortlist.cuh"

enum Job { TOKENS, RAW_LOGPROBS, FILTERED_LOGPROBS, FILTER };
enum Parameter { TOP_K, TOP_P, TEMPERATURE, MIN_P, SEED, OFFSET, PARAMETERS };

struct Call {
  const void* values;
  const char* arrays[PARAMETERS];  // Null where the scalar applies.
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

// The summary follows this in shared memory. cuda.py knows its size.
struct alignas(16) Shared {
  union {
    ByteCounts byte_counts;
    Histogram histogram;
    Rank candidates[CANDIDATES];
  };
  u32 cursors[BINS];
  Mailroom mail;
  Noticeboard board;
  u64 parameters[PARAMETERS];
  u32 counts[2];
};
static_assert(sizeof(Shared) == 33136);

// Reads one parameter in each of a block's first threads. The load is in flight while the row is surveyed.
struct ParameterReader {
  u32 low = 0, high = 0;

  __device__ ParameterReader(const Call& call, i64 row) {
    int which = threadIdx.x;
    if (which >= PARAMETERS || !call.arrays[which]) return;
    int wide = call.wide >> which & 1;
    const u32* words = reinterpret_cast<const u32*>(call.arrays[which]) + (call.per_row >> which & 1 ? row << wide : 0);
    low = words[0];
    high = words[wide];
  }

  __device__ void publish(const Call& call, u64* parameters) const {
    int which = threadIdx.x;
    if (which >= PARAMETERS) return;
    u64 word = call.arrays[which] ? u64(high) << 32 | low : call.scalars[which];
    if (!(call.wide >> which & 1)) word = call.is_unsigned >> which & 1 ? u64(low) : u64(i64(i32(low)));
    else if (which >= TOP_P && which <= MIN_P) word = __float_as_uint(f32(bit_cast<f64>(word)));
    parameters[which] = word;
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

// The row's largest value, and a cut that keeps its best `k` tokens and few more: each block vouches for its share.
template <class T>
__device__ __forceinline__ Rank bound_top_k(Team& team, const GroupTops& groups, int k, ByteCounts& counts, f32& top) {
  top = fmaxf(fmaxf(groups.at[0], groups.at[1]), fmaxf(groups.at[2], groups.at[3]));
  u32 most = warp_reduce(key_of(top), Max());
  u32 least = k ? key_reached_by(team.divide(k), groups, counts, is_same<T, bf16> ? 2 : 4) : 0;
  const u64* words = team.exchange(u64(most) << 32 | least);
#pragma unroll 1
  for (int at = lane_index(); at < team.warps(); at += WARP) {
    most = max(most, u32(words[at] >> 32));
    least = min(least, u32(words[at]));
  }
  top = value_of_key(warp_reduce(most, Max()));
  return u64(warp_reduce(least, Min())) << INDEX_BITS;
}

template <class T, class Scale>
__device__ __forceinline__ void write_filtered(const Team& team, const Row<T>& row, const Scale& scale, Kept kept, f32* out) {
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
  u64 needed = mass_needed(top_p, Pool<T, Scale>(team, summary.row, scale, top_k, shared.board).total);
  // Tokens this light cannot fill the share that top-p drops, however many there are.
  low = max(low, scale.at_least((1.0 - top_p) / (4.0 * summary.row.length)));
  return find_cut(team, summary, Mass<Scale>{scale}, needed, low, rank_of(scale.top, 0), shared.histogram, shared.board);
}

// All threads of a team take the same branches: each depends only on what they have exchanged.
template <class T, class Scale, Job JOB>
__global__ void __launch_bounds__(THREADS, 2) sample_rows(const __grid_constant__ Call call) {
  Shared& shared = *dynamic_shared<Shared>();
  uint4* spare = reinterpret_cast<uint4*>(&shared + 1);
  i64 number = i64(blockIdx.y) * gridDim.x + (blockIdx.x >> (31 - __clz(cluster_size())));
  if (number >= call.rows) return;
  Team team(shared.mail);
  reinterpret_cast<u64*>(&shared.byte_counts)[threadIdx.x] = 0;
  reinterpret_cast<u64*>(shared.cursors)[threadIdx.x] = 0;
  if (threadIdx.x < 2) shared.counts[threadIdx.x] = 0;
  Row<T> row(static_cast<const T*>(call.values) + number * call.stride, int(call.vocab));
  Summary<T> summary(row, team, spare, int(call.batches));

  await_previous_kernel();
  ParameterReader reader(call, number);
  GroupTops groups = summary.survey();
  reader.publish(call, shared.parameters);
  team.assemble();
  __syncthreads();
  Filters filters(shared.parameters, row.length);
  f32 top;
  Rank top_k = bound_top_k<T>(team, groups, filters.top_k, shared.byte_counts, top);
  Scale scale(top, filters.temperature);
  bool is_first = team.rank == 0 && threadIdx.x == 0;
  if (top < Scale::LOWEST) {
    if constexpr (JOB == FILTER) write_filtered(team, row, scale, {scale.all(), 0}, call.floats + number * row.length);
    if (JOB != FILTER && is_first) call.set_token(number, call.fallback);
    if (JOB != FILTER && JOB != TOKENS && is_first) call.floats[number] = -infinity();
    return;
  }

  Kept kept = {};
  u64 raw_mass = 0;
  if constexpr (JOB == RAW_LOGPROBS) raw_mass = Pool<T, Scale>(team, row, Scale(top, 1.0f), scale.all(), shared.board).total;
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
      Rank* binned = reinterpret_cast<Rank*>(spare);
      sort_best(shared.candidates, listed, filters.top_k, scale, value_of(top_k), binned, shared.cursors, shared.board);
      Shortlist list(shared.candidates, min(listed, filters.top_k), scale, shared.board);
      kept = list.filter(filters.top_p, least, shared.board);
      if (JOB != FILTER && list.ranks[0]) token = list.token_at(__umul64hi(random(0), kept.mass));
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
    if constexpr (JOB == RAW_LOGPROBS) call.floats[number] = Scale(top, 1.0f).log_probability(value_of(token), raw_mass);
    if constexpr (JOB == FILTERED_LOGPROBS) call.floats[number] = scale.log_probability(value_of(token), kept.mass);
  }
}
