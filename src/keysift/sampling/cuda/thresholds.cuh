// Exact thresholds for top-k and top-p, of any number of tokens, by a weighted radix select over the row.
#pragma once
#include "cuda/include/radix_select_weighted.cuh"
#include "sampling/cuda/chunk_maxima.cuh"

namespace ks::sampling {

using Histogram = WeightHistogram<THREADS>;

// A prefix may keep up to `surplus` more tokens than are needed.
struct ByCount {
  u32 surplus;

  __device__ UnitWeight weight(f32) const { return {}; }
  __device__ u64 least_weight(f32) const { return surplus + 1; }
};

template <class Scale> struct ByMass {
  const Scale& scale;

  __device__ u64 weight(f32 value) const { return weight_of(scale, value); }
  // The weight is halved, because rounding may weigh a larger value a little less.
  __device__ u64 least_weight(f32 value) const { return weight(value) / 2; }
};

// Finds the shortest prefix whose measure reaches `needed`, or the prefix `low` if all fall short. It looks first at
// the tokens from `guess` up, which should be few. No sort key may exceed `high`. Without `WANTS_THRESHOLD`, only the
// measure comes out right, which spares the passes that choose among equal values.
template <bool WANTS_THRESHOLD, class Row, class Measure>
__device__ __forceinline__ Kept find_prefix(
    Cluster& cluster, const ChunkMaxima<Row>& maxima, Measure measure, u64 needed, SortKey low, SortKey guess,
    SortKey high, Histogram& histogram, BlockScratch& scratch) {
  constexpr u64 STEP = 1ull << (INDEX_BITS + Row::ZERO_BITS);  // The keys of neighbouring values lie so far apart.
  WeightedRange range = {max(low, guess), high, needed};
  auto visit = [&](auto offer) {
    f32 least = value_of(range.low), most = value_of(range.high);
    maxima.visit(least, [&](const auto& values, int first) {
#pragma unroll
      for (int j = 0; j < width_of(values); ++j) {
        f32 value = values.at[j];
        if (value >= least && value <= most) offer(key_of(value, first + j), [&] { return measure.weight(value); });
      }
    });
  };
#pragma unroll 1
  while (true) {
    if (!weighted_radix_pass(cluster, range, visit, histogram, scratch)) {
      if (range.low == low) return {low, needed - range.needed + range.weight};
      range = {low, range.low - 1, range.needed - range.weight};
      continue;
    }
    // The range shrinks to the keys that tokens can have. It holds one at least.
    SortKey greatest = range.high & -STEP, least = (range.low + STEP - LAST_INDEX - 1) & -STEP;
    range.high = min(range.high, greatest + LAST_INDEX);
    range.low = max(range.low, least + (LAST_INDEX + 1 - maxima.row.length));
    u64 above = needed - range.needed, spare = range.weight - range.needed;
    bool keeps_range = range.low == range.high || spare < measure.least_weight(value_of(least));
    if (keeps_range) return {range.low, above + range.weight};
    if constexpr (!WANTS_THRESHOLD) {
      if (least == greatest) return {0, needed + spare % measure.weight(value_of(least))};
    }
  }
}

// Finds the shortest prefix that has the mass `needed`, a share `top_p` of some total, or `low` if that is shorter.
template <bool WANTS_THRESHOLD, class Row, class Scale>
__device__ __forceinline__ Kept find_nucleus(
    Cluster& cluster, const ChunkMaxima<Row>& maxima, const Scale& scale, f32 top_p, u64 needed, SortKey low,
    Histogram& histogram, BlockScratch& scratch) {
  // Top-p drops at least so many times the best token's weight. A token is never needed if a whole row of its like
  // could not fill that, and most rows need only tokens of which a few thousand would.
  f32 dropped = (1.0f - top_p) * fmaxf(f32(needed) / f32(weight_of(scale, scale.top)), 1.0f);
  low = max(low, scale.near(fminf(dropped / (4.0f * maxima.row.length), 1.0f)));
  SortKey guess = scale.near(fminf(dropped / LIKELY_TAIL_TOKENS, 1.0f));
  return find_prefix<WANTS_THRESHOLD>(
      cluster, maxima, ByMass<Scale>{scale}, needed, low, guess, key_of(scale.top, 0), histogram, scratch);
}

}  // namespace ks::sampling
