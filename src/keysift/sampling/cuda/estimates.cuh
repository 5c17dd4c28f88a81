// Sampling from probabilities in one read, with top-p or no filter. Weights depend on the row's largest entry, so
// `sample_rows` reads a row once for that and again to weigh it. But probabilities are scaled by a power of two, so
// masses weighed by a local maximum need only a shift, and are then right to within a known margin. As with a filtered
// geometric predicate, a decision stands if the margin cannot change it, and otherwise the draw starts again from
// exact masses. The token is therefore that of `sample_rows`.
#pragma once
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

// Holds a mass in the units of a row whose largest entry has this biased exponent.
struct LocalMass {
  static constexpr int MASS_BITS = 56, LAST_SCALED_EXPONENT = 252;
  u64 mass = 0;
  int exponent = 0;

  __device__ static int exponent_of(f32 value) { return __float_as_uint(value) >> 23 & 0xff; }
  __device__ static LocalMass of(u64 word) { return {word & ((1ull << MASS_BITS) - 1), int(word >> MASS_BITS)}; }
  __device__ u64 word() const { return u64(exponent) << MASS_BITS | mass; }
  __device__ ProbabilityScale scale() const { return {__uint_as_float(exponent << 23), 1.0f}; }
  __device__ void raise(int to) { mass >>= min(to - exponent, 63), exponent = to; }
};

enum class Verdict { ACCEPTED, REJECTED, UNSURE };

// The cluster's warps take a stretch each in every turn. All threads make every call.
template <class T> struct EstimatedRow {
  static constexpr int LOADS = Row<T>::LOADS;
  static constexpr int ROUNDING_BITS = 19;  // A float sum of a batch is right to this many bits.
  static_assert(LOADS + Row<T>::WIDTH < 1 << (24 - ROUNDING_BITS));

  Cluster& cluster;
  EstimateStorage& shared;
  Row<T> row;
  int stretch = stretch_for(row.vectors, LOADS);
  int stretches = max(1, ceil_div(row.vectors, stretch)), turns = cluster.per_block(ceil_div(stretches, WARPS));
  u64 margin = 0;  // The errors of all the stretches' masses add up to less than this.

  // Reads the row and returns its scale. Each of the first threads stores a stretch's mass, with no barrier after.
  __device__ __forceinline__ ProbabilityScale estimate() {
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      f32 top = 0.0f;
      LocalMass own;
      visit(turn, true, [&](const auto& batch) {
#pragma unroll
        for (const auto& tokens : batch) top = fmaxf(top, tokens.largest());
        own.raise(LocalMass::exponent_of(top));
        ProbabilityScale scale = own.scale();
        WeightSum sum;
#pragma unroll
        for (const auto& tokens : batch) {
#pragma unroll
          for (f32 value : tokens.values().at) sum.add(scale.share(value));
        }
        own.mass += sum.total();
      });
      shared.maxima[turn][threadIdx.x] = top;
      own.raise(warp_reduce(own.exponent, Max()));
      cluster.send(stretch_in(turn), LocalMass{warp_sum_u64(own.mass), own.exponent}.word());
    }
    int count = turns * cluster.warps(), exponent = 0;
    const u64* words = cluster.receive(count);
#pragma unroll 4
    for (int at = lane_index(); at < count; at += WARP) exponent = max(exponent, LocalMass::of(words[at]).exponent);
    LocalMass own = LocalMass::of(threadIdx.x < count ? words[threadIdx.x] : 0);
    own.raise(warp_reduce(exponent, Max()));
    if (threadIdx.x < count) shared.masses[threadIdx.x] = own.mass;
    // A token is rounded by half a unit here and in its exact weight, and each shift loses less than one.
    margin = own.exponent <= LocalMass::LAST_SCALED_EXPONENT ? 2 * u64(row.length) + 256 : 1ull << 62;
    return own.scale();
  }

  // Accepts a token if the better ones weigh less than `needed`, which may be wrong by `error`. It stops at the first
  // turn after which the rest of the row, of all the estimated mass `total`, cannot change the verdict. Unless the
  // error is zero, it adds floats, and compares all tokens of a vector with one value.
  __device__ __forceinline__ Verdict judge(
      SortKey token, const ProbabilityScale& scale, u64 total, u64 needed, u64 error) {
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
  __device__ __forceinline__ u64 tie_before(const Prefix& drawn, const ProbabilityScale& scale) const {
    if (cluster.block_rank || drawn.index < row.head || drawn.index >= row.first_index(row.vectors)) return 0;
    bool precedes = threadIdx.x < u32(drawn.index - row.head) % Row<T>::WIDTH;
    return precedes && row.token(drawn.index - 1 - threadIdx.x) == drawn.value ? weight_of(scale, drawn.value) : 0;
  }

  __device__ int stretch_in(int turn) const {
    return turn * cluster.warps() + warp_index() * cluster.size + cluster.block_rank;
  }

  // Calls `use` with arrays of this thread's tokens in a turn's stretch, padded with zeros. The whole warp calls it,
  // and a lane that does not want its vectors gets zeros.
  template <class Use> __device__ __forceinline__ void visit(int turn, bool wants, Use use) const {
    int number = stretch_in(turn), end = min((number + 1) * stretch, row.vectors);
#pragma unroll 1
    for (int start = number * stretch + lane_index(); start - lane_index() < end; start += LOADS * WARP) {
      Placed<StoredTokens<T>> batch[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        int vector = start + i * WARP;
        batch[i] = {{wants && vector < end ? row.vector(vector) : uint4{}}, row.first_index(vector)};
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
template <class T, bool HAS_TOP_P>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
sample_by_estimates(const __grid_constant__ SampleArguments call) {
  EstimateStorage& shared = *dynamic_shared<EstimateStorage>();
  i64 number = draw_number();
  if (number >= call.rows) return;
  Cluster cluster(shared.exchange);
  Request request(number);
  EstimatedRow<T> estimated = {cluster, shared, Row<T>(call.row<T>(number), int(call.vocab))};
  ParameterReader reader(call, request, threadIdx.x);
  cluster.wait_until_ready();
  pdl_wait();
  pdl_launch_dependents();
  reader.load();
  ProbabilityScale scale = estimated.estimate();
  reader.publish(shared.parameters);

  int rank = cluster.block_rank * THREADS + threadIdx.x;
  SortKey threshold = scale.all();
  u64 error = estimated.margin, estimated_total = 0, needed = 0;
#pragma unroll 1
  for (u32 attempt = 0;;) {
    const u64* masses = error && !attempt ? shared.masses : nullptr;
    Pool<Row<T>, ProbabilityScale> pool(
        cluster, estimated.row, scale, threshold, shared.scratch, estimated.stretch, masses);
    if (!pool.total()) return call.set_nothing<ProbabilityScale, TOKENS, false>(number, rank, 0);
    if (masses) estimated_total = pool.total();
    f32 top_p = float_parameter(shared.parameters, TOP_P);
    if (HAS_TOP_P && !attempt && top_p < 1.0f) needed = mass_needed(fmaxf(top_p, 0.0f), pool.total());
    u64 margin = masses ? error : 0;
    SortKey token;
    Verdict verdict;
#pragma unroll 1
    do {
      u64 point = __umul64hi(random_word(call, request, shared.parameters, attempt), pool.total());
      token = point + margin < pool.total() ? pool.token_at(point, shared.scratch, margin) : 0;
      u64 most_better = token ? pool.total() + error - weight_of(scale, value_of(token)) : 0;
      if (!token) verdict = Verdict::UNSURE;
      else if (token < threshold) verdict = Verdict::REJECTED;
      else if (!needed || most_better + error < needed) verdict = Verdict::ACCEPTED;
      else verdict = estimated.judge(token, scale, estimated_total, needed, error);
      threshold = max(threshold, token + 1);
    } while (HAS_TOP_P && verdict == Verdict::REJECTED && ++attempt % ATTEMPTS_PER_POOL);
    if (verdict == Verdict::ACCEPTED) {
      if (rank == 0) call.set_token<TOKENS, false>(number, token, scale, {});
      return;
    }
    if (verdict == Verdict::UNSURE) threshold = scale.all(), error = 0, attempt = 0;
  }
}

}  // namespace ks::sampling
