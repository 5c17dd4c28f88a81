// Exact thresholds for top-k and top-p, of any number of tokens, by a weighted radix select over the row.
#pragma once
#include "cuda/include/radix_select_weighted.cuh"
#include "sampling/cuda/chunk_maxima.cuh"

namespace ks::sampling {

using Histogram = WeightHistogram<THREADS>;

struct ByCount {
  __device__ UnitWeight weight(f32) const { return {}; }
  __device__ u64 least_weight(f32) const { return 1; }
};

template <class Scale> struct ByMass {
  const Scale& scale;

  __device__ u64 weight(f32 value) const { return weight_of(scale, value); }
  // The weight is halved, because rounding may weigh a larger value a little less.
  __device__ u64 least_weight(f32 value) const { return weight(value) / 2; }
};

// Returns the threshold of the shortest prefix whose measure reaches `needed`, or `low` if all fall short.
// The threshold must lie from `low` to `high`, and no sort key may exceed `high`.
template <class T, class Measure>
__device__ __forceinline__ SortKey find_threshold(
    Cluster& cluster, const ChunkMaxima<T>& maxima, Measure measure, u64 needed, SortKey low, SortKey high,
    Histogram& histogram, BlockScratch& scratch) {
  auto visit = [&](SortKey from, SortKey to, auto offer) {
    f32 least = value_of(from), most = value_of(to);
    maxima.visit(least, [&](const auto& values, int first) {
#pragma unroll
      for (int j = 0; j < width_of(values); ++j) {
        f32 value = values.at[j];
        if (value >= least && value <= most) offer(key_of(value, first + j), [&] { return measure.weight(value); });
      }
    });
  };
  auto least_weight = [&](SortKey from) { return measure.least_weight(value_of(from)); };
  return weighted_radix_select(cluster, needed, low, high, visit, least_weight, histogram, scratch);
}

}  // namespace ks::sampling
