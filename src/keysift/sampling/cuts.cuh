// The exact cut of a prefix of any length, by count or by mass: a radix select over the row.
#pragma once
#include "sampling/row.cuh"

constexpr int BIN_BITS = 10;
constexpr int BINS = 1 << BIN_BITS;
static_assert(BINS == 2 * THREADS);

// 64-bit sums from 32-bit atomics: whoever wraps the low word carries into the high one.
struct Histogram {
  u32 words[BINS][2];

  __device__ void add(int bin, u64 amount) {
    u32 low = u32(amount);
    u32 high = u32(amount >> 32) + (atomicAdd(&words[bin][0], low) + low < low);
    if (high) atomicAdd(&words[bin][1], high);
  }
};

struct Count {
  __device__ void add(Histogram& histogram, int bin, f32) const { atomicAdd(&histogram.words[bin][0], 1u); }
  __device__ u64 least(f32) const { return 1; }
};

template <class Scale> struct Mass {
  const Scale& scale;

  __device__ void add(Histogram& histogram, int bin, f32 value) const { histogram.add(bin, weight_of(scale, value)); }
  // Halved, because rounding may weigh a larger value a little less.
  __device__ u64 least(f32 value) const { return weight_of(scale, value) / 2; }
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
    Line line(even + odd, board);
    if (u64 offset = line.offset_of(needed - 1); offset < line.own) {
      bool is_odd = offset >= even;
      board.words[0] = 2 * threadIdx.x + is_odd;
      board.words[1] = offset + 1 - (is_odd ? even : 0);
      board.words[2] = is_odd ? odd : even;
    }
    cluster_sync();
    if (line.total < needed) break;
    high -= board.words[0] << shift;
    low = max(low, high - min(high, (1ull << shift) - 1));
    needed = board.words[1];
    if (board.words[2] - needed < measure.least(value_of(low))) break;  // No token of this bin can be spared.
  }
  return low;
}
