// Finding where a row's best tokens end: a quick bound, and the exact cut by count or by mass.
#pragma once
#include "sampling/row.cuh"

constexpr int BIN_BITS = 10;
constexpr int BINS = 1 << BIN_BITS;
static_assert(BINS == 2 * THREADS);

// One histogram for each byte of a key. They must start as zeros.
struct alignas(16) ByteCounts {
  u32 of_level[4][256];
};

// A key that at least `wanted` of the block's groups reach, and not many more. Each group stands for another token,
// so as many tokens reach it. Every warp scans the histograms for itself, which saves a barrier a level.
__device__ __forceinline__ u32 key_reached_by(int wanted, const GroupTops& groups, ByteCounts& counts, int levels) {
  if (wanted > GROUPS * THREADS) return 0;
  u32 slack = wanted / 4 + 8, remaining = wanted;
  u32 path = 0;  // The leading bytes of the answer's complement.
#pragma unroll 1
  for (int level = 0;; ++level) {
    int shift = 24 - 8 * level;
    u32* histogram = counts.of_level[level];
#pragma unroll
    for (f32 top : groups.at) {
      u32 byte = (~key_of(top) >> shift) - (path << 8);
      if (byte < 256) atomicAdd(histogram + byte, 1u);
    }
    __syncthreads();
    auto mine = reinterpret_cast<const Pack<u32, 8>*>(histogram)[lane_index()];
#pragma unroll
    for (int i = 1; i < 8; ++i) mine.at[i] += mine.at[i - 1];
    u32 before = warp_inclusive_sum(mine.at[7]) - mine.at[7];
    u32 passed = 0;  // The groups in the bins that fall short, above the number of those bins.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (before + mine.at[i] < remaining) passed = (before + mine.at[i]) << 8 | (lane_index() * 8 + i + 1);
    }
    passed = warp_reduce(passed, Max());
    remaining -= passed >> 8;
    path = path << 8 | (passed & 255);
    if (level + 1 == levels || (level > 0 && histogram[passed & 255] <= remaining + slack)) return ~path << shift;
  }
}

// 64-bit sums from 32-bit atomics: whoever wraps the low word carries into the high one.
struct Histogram {
  u32 words[BINS][2];

  __device__ void add(int bin, u64 amount) {
    u32 low = u32(amount);
    u32 high = u32(amount >> 32) + (atomicAdd(&words[bin][0], low) + low < low);
    if (high) atomicAdd(&words[bin][1], high);
  }
};

// For one block scan at a time, and what one thread then tells the others.
struct Noticeboard {
  u64 scan[WARP];
  u64 words[4];
};

struct Count {
  __device__ void add(Histogram& histogram, int bin, f32) const { atomicAdd(&histogram.words[bin][0], 1u); }
  __device__ u64 least(f32) const { return 1; }
};

template <class Scale> struct Mass {
  const Scale& scale;

  __device__ void add(Histogram& histogram, int bin, f32 value) const { histogram.add(bin, weight_of(scale, finite(value))); }
  // Halved, because rounding may weigh a larger value a little less.
  __device__ u64 least(f32 value) const { return weight_of(scale, finite(value)) / 2; }
};

// The cut of the shortest prefix whose measure reaches `needed`, given that it lies from `low` to `high` and that
// no rank exceeds `high`. It is `low` if they all fall short. Each pass narrows the range by BIN_BITS bits.
template <class T, class Measure>
__device__ __forceinline__ Rank find_cut(
    Team& team, const Summary<T>& summary, Measure measure, u64 needed, Rank low, Rank high, Histogram& histogram,
    Noticeboard& board) {
  using Pair = Pack<u64, 2>;
  Pair* pair = reinterpret_cast<Pair*>(&histogram) + threadIdx.x;
  while (low < high) {
    int shift = max(0, 64 - __clzll(high - low) - BIN_BITS);
    *pair = {};
    __syncthreads();
    f32 least = value_of(low), most = value_of(high);
    summary.visit(least, [&](const auto& values, int first) {
#pragma unroll
      for (int j = 0; j < width_of(values); ++j) {
        f32 value = values.at[j];
        if (!(value >= least && value <= most)) continue;
        u64 behind = high - rank_of(value, first + j);
        if (behind <= high - low) measure.add(histogram, int(behind >> shift), value);
      }
    });
    cluster_sync();
    u64 even = 0, odd = 0;
#pragma unroll 2
    for (int block = 0; block < team.size; ++block) {
      Pair theirs = *cluster_map(pair, block);
      even += theirs.at[0];
      odd += theirs.at[1];
    }
    auto [before, total] = block_scan(even + odd, board.scan);
    if (before < needed && needed <= before + even + odd) {
      bool is_odd = needed > before + even;
      board.words[0] = 2 * threadIdx.x + is_odd;
      board.words[1] = needed - before - (is_odd ? even : 0);
      board.words[2] = is_odd ? odd : even;
    }
    cluster_sync();
    if (total < needed) break;
    high -= board.words[0] << shift;
    low = max(low, high - min(high, (1ull << shift) - 1));
    needed = board.words[1];
    if (board.words[2] - needed < measure.least(value_of(low))) break;  // No token of this bin can be spared.
  }
  return low;
}
