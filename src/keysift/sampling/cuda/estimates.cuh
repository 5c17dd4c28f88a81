// Sampling in one read, with no filter or, from probabilities, with top-p. Weights depend on the row's largest entry,
// so `sample_rows` reads a row once for that and again to weigh it. Here the first read estimates the masses, to within
// a known margin. As with a filtered geometric predicate, a decision stands if the margin cannot change it, and
// otherwise the draw starts again from exact masses. The token is therefore that of `sample_rows`.
#pragma once
#include "sampling/cuda/local_mass.cuh"
#include "sampling/cuda/parameters.cuh"
#include "sampling/cuda/rejection.cuh"

namespace ks::sampling {

struct alignas(16) EstimateStorage {
  DsmemExchange exchange;
  BlockScratch scratch;
  u64 parameters[PARAMETERS];
  u64 masses[MAX_STRETCHES];
  f32 maxima[MAX_STRETCHES / WARPS][THREADS];  // A thread keeps the largest of its tokens in each stretch.
};
static_assert(sizeof(EstimateStorage) <= ESTIMATE_STORAGE_BYTES, "planner.py counts on this");

enum class Verdict { ACCEPTED, REJECTED, UNSURE };

// The cluster's warps take a stretch each in every turn. All threads make every call.
template <class T, class Scale> struct EstimatedRow {
  using Local = LocalMass<Scale>;
  static constexpr int LOADS = Row<T>::LOADS;
  static constexpr int ROUNDING_BITS = 19;  // A float sum of a batch is right to this many bits.
  static_assert(LOADS + Row<T>::WIDTH < 1 << (24 - ROUNDING_BITS));

  Cluster& cluster;
  EstimateStorage& shared;
  Row<T> row;
  int stretch = stretch_for(row.vectors, LOADS);
  int stretches = max(1, ceil_div(row.vectors, stretch)), turns = cluster.per_block(ceil_div(stretches, WARPS));
  u64 margin = 0;  // The errors of all the stretches' masses add up to less than this.

  // Reads the row and returns its scale, given that of a row without weight. Each of the first threads stores a
  // stretch's mass, with no barrier after.
  __device__ __forceinline__ Scale estimate(const Scale& lowest) {
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      f32 top = Scale::dropped();
      Local own(lowest);
      visit(turn, true, [&](const auto& batch) {
#pragma unroll
        for (const auto& tokens : batch) top = fmaxf(top, tokens.largest());
        own.raise(top);
        own.add(batch);
      });
      shared.maxima[turn][threadIdx.x] = top;
      cluster.send(stretch_in(turn), own.word_of_warp());
    }
    const int count = turns * cluster.warps();
    const u64* words = cluster.receive(count);
    f32 top = Scale::dropped();
#pragma unroll 4
    for (int at = lane_index(); at < count; at += WARP) top = fmaxf(top, Local::top_of(words[at]));
    const Scale scale = lowest.with_top(number_of(warp_reduce(ordered_number(top), Max())));
    if (threadIdx.x < count) shared.masses[threadIdx.x] = Local::mass_of(words[threadIdx.x], scale);
    return scale;
  }

  // A token is rounded by half a unit here and in its exact weight, and each stretch loses less than one.
  __device__ void set_margin(const Scale& scale, u64 total) {
    margin = 2 * u64(row.length) + MAX_STRETCHES + Local::error(scale, total, stretch / (LOADS * WARP));
  }

  // Returns the index of the first token that has the row's largest value, or at least the row's length if none has.
  __device__ __forceinline__ int first_of(f32 top) {
    int first = row.length;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      const bool has_top = shared.maxima[turn][threadIdx.x] == top;
      if (!__any_sync(ALL_LANES, has_top)) continue;
      visit(turn, has_top, [&](const auto& batch) {
#pragma unroll
        for (const auto& tokens : batch) {
          int index = tokens.first;
#pragma unroll
          for (f32 value : tokens.values().at) first = min(first, value == top ? index : first), ++index;
        }
      });
    }
    return cluster.minimum(first);
  }

  // Accepts a token if the better ones weigh less than `needed`, which may be wrong by `error`. It stops at the first
  // turn after which the rest of the row, of all the estimated mass `total`, cannot change the verdict. Unless the
  // error is zero, it adds floats, and compares all tokens of a vector with one value.
  __device__ __forceinline__ Verdict judge(SortKey token, const Scale& scale, u64 total, u64 needed, u64 error) {
    const Prefix prefix(token), better_ones(token + 1);
    if (error) error = 2 * error + (total >> ROUNDING_BITS);
    u64 better = 0, own = error ? tie_before(prefix, scale) : 0;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, own = 0) {
      u64 seen = 0;
      bool has_better = shared.maxima[turn][threadIdx.x] >= prefix.value;
      if (__any_sync(ALL_LANES, has_better)) {
        visit(turn, has_better, [&](const auto& batch) {
          if (error) {
            f32 sum = 0.0f;
#pragma unroll
            for (const auto& tokens : batch) {
              auto values = tokens.values();
              f32 least = tokens.first + width_of(values) <= prefix.index ? prefix.value : prefix.next_value;
              f32 part = 0.0f;
#pragma unroll
              for (f32 value : values.at) part = value >= least ? fmaf(value, scale.factor, part) : part;
              sum += part;
            }
            own += u64(ceilf(sum * FULL_WEIGHT));
          } else {
            WeightSum sum;
#pragma unroll
            for (const auto& tokens : batch) {
              int index = tokens.first;
#pragma unroll
              for (f32 value : tokens.values().at) sum.add(scale.share(better_ones.mask(value, index++)));
            }
            own += sum.total();
          }
        });
      }
#pragma unroll 1
      for (int at = lane_index(); at < cluster.warps(); at += WARP) seen += shared.masses[turn * cluster.warps() + at];
      __syncwarp();
      total -= warp_sum_u64(seen);
      better += cluster.sum(own);
      if (better >= needed + error) return Verdict::REJECTED;
      if (better + error + (turn + 1 < turns ? total + margin : 0) < needed) return Verdict::ACCEPTED;
    }
    return better ? Verdict::UNSURE : Verdict::ACCEPTED;
  }

 private:
  template <class Tokens> struct Placed : Tokens {
    int first;
  };

  // The first threads each weigh one of the tokens that precede the drawn one in its vector, if it has the same value.
  __device__ __forceinline__ u64 tie_before(const Prefix& drawn, const Scale& scale) const {
    if (cluster.block_rank || drawn.index < row.head || drawn.index >= row.first_index(row.vectors)) return 0;
    bool precedes = threadIdx.x < u32(drawn.index - row.head) % Row<T>::WIDTH;
    return precedes && row.token(drawn.index - 1 - threadIdx.x) == drawn.value ? weight_of(scale, drawn.value) : 0;
  }

  __device__ int stretch_in(int turn) const {
    return turn * cluster.warps() + warp_index() * cluster.size + cluster.block_rank;
  }

  // Calls `use` with arrays of this thread's tokens in a turn's stretch, padded with dropped tokens. The whole warp
  // calls it, and a lane that does not want its vectors gets only padding.
  template <class Use> __device__ __forceinline__ void visit(int turn, bool wants, Use use) const {
    constexpr u32 DROPPED = is_same<Scale, LogitScale> ? (SIGN_BIT<T> | INFINITY_BITS<T>) * (~0u / Bits<T>(~0u)) : 0;
    const uint4 padding = {DROPPED, DROPPED, DROPPED, DROPPED};
    int number = stretch_in(turn), end = min((number + 1) * stretch, row.vectors);
#pragma unroll 1
    for (int start = number * stretch + lane_index(); start - lane_index() < end; start += LOADS * WARP) {
      Placed<StoredTokens<T>> batch[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        int vector = start + i * WARP;
        batch[i] = {{wants && vector < end ? row.vector(vector) : padding}, row.first_index(vector)};
      }
      __syncwarp();  // This keeps the loads together, ahead of their uses.
      use(batch);
    }
    if (int loose = row.loose_index(number == 0, number == stretches - 1); loose < row.length) {
      Placed<ComputedTokens<1>> batch[] = {{{{{row.token(loose)}}}, loose}};
      use(batch);
    }
  }
};

// It draws as `draw_by_rejection` does. All of a cluster's threads take the same branches, as in `sample_rows`.
template <class T, class Scale, bool HAS_TOP_P>
__global__ void __launch_bounds__(THREADS, HAS_TOP_P ? ROOMY_BLOCKS : BLOCKS_PER_MULTIPROCESSOR)
sample_by_estimates(const __grid_constant__ SampleArguments call) {
  EstimateStorage& shared = *dynamic_shared<EstimateStorage>();
  i64 number = draw_number();
  if (number >= call.rows) return;
  Cluster cluster(shared.exchange);
  Request request(number);
  EstimatedRow<T, Scale> estimated = {cluster, shared, Row<T>(call.row<T>(number), int(call.vocab))};
  ParameterReader reader(call, request, threadIdx.x);
  cluster.wait_until_ready();
  pdl_wait();
  pdl_launch_dependents();
  reader.load();
  constexpr bool HAS_TEMPERATURE = is_same<Scale, LogitScale>;
  static_assert(!HAS_TEMPERATURE || !HAS_TOP_P);
  u64 early[PARAMETERS] = {0, 0, 0, __float_as_uint(1.0f)};
  read_parameters<HAS_TEMPERATURE << TEMPERATURE>(call, request, early);
  const Filters filters(early, estimated.row.length);
  const Scale scale = estimated.estimate(Scale(Scale::LOWEST, filters.temperature));
  reader.publish(shared.parameters);

  int rank = cluster.block_rank * THREADS + threadIdx.x;
  auto set_nothing = [&] { call.set_nothing<Scale, TOKENS, false>(number, rank, 0); };
  auto set_token = [&](SortKey token) {
    if (rank == 0) call.set_token<TOKENS, false>(number, token, scale, {});
  };
  if (HAS_TEMPERATURE && filters.top_k) {  // The row is greedy.
    const int best = estimated.first_of(scale.top);
    return best < estimated.row.length ? set_token(key_of(scale.top, best)) : set_nothing();
  }
  SortKey threshold = scale.all();
  u64 error = NO_BOUND, estimated_total = 0, needed = 0;
#pragma unroll 1
  for (u32 attempt = 0;;) {
    const u64* masses = error && !attempt ? shared.masses : nullptr;
    Pool<Row<T>, Scale> pool(cluster, estimated.row, scale, threshold, shared.scratch, estimated.stretch, masses);
    if (!pool.total()) return set_nothing();
    if (masses) estimated.set_margin(scale, estimated_total = pool.total()), error = estimated.margin;
    f32 top_p = float_parameter(shared.parameters, TOP_P);
    if (HAS_TOP_P && !attempt && top_p < 1.0f) needed = mass_needed(fmaxf(top_p, 0.0f), pool.total());
    u64 margin = masses ? error : 0;
    SortKey token;
    Verdict verdict = Verdict::UNSURE;
#pragma unroll 1
    do {
      u64 point = __umul64hi(random_word(call, request, shared.parameters, attempt), pool.total());
      // With a margin that is wide beside even the best token, the search would seldom come to a decision.
      const bool may_decide = margin < u64(FULL_WEIGHT / 4) && point + margin < pool.total();
      token = may_decide ? pool.token_at(point, shared.scratch, margin) : 0;
      u64 most_better = token ? pool.total() + error - weight_of(scale, value_of(token)) : 0;
      if (!token) verdict = Verdict::UNSURE;
      else if (token < threshold) verdict = Verdict::REJECTED;
      else if (!needed || most_better + error < needed) verdict = Verdict::ACCEPTED;
      else if constexpr (HAS_TOP_P) verdict = estimated.judge(token, scale, estimated_total, needed, error);
      threshold = max(threshold, token + 1);
    } while (HAS_TOP_P && verdict == Verdict::REJECTED && ++attempt % ATTEMPTS_PER_POOL);
    if (verdict == Verdict::ACCEPTED) return set_token(token);
    if (verdict == Verdict::UNSURE) threshold = scale.all(), error = 0, attempt = 0;
  }
}

}  // namespace ks::sampling
