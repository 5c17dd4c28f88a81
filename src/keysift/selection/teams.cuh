// The three teams that can share a row: a warp, a block and the whole grid.
//
// A team is a number of warps, and has a histogram of four bins for each thread of its `local` part: the part
// that shares memory. All its threads make each call together.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"
#include "selection/rows.cuh"

// Two numbers that a team reduces in one step.
template <class T> struct Pair {
  T first, second;
};

template <class T, class Op> constexpr T IDENTITY = is_same<Op, Min> ? ~T(0) : T(0);

template <class T, class Op> __device__ __forceinline__ Pair<T> reduce_lanes(Pair<T> mine, Op op) {
  return {warp_reduce(mine.first, op), warp_reduce(mine.second, op)};
}

enum Over { ALL_WARPS, EARLIER_WARPS };

// A bin of a histogram, and how many keys lie before it and in it.
template <class Position> struct alignas(16) Bin {
  Position index, before, count;
};

template <class V, int THREADS> struct Histogram {
  Pack<u32, 4> bins[THREADS];
  Bin<PositionOf<V>> found;
};

// A warp if THREADS is 32, and else a block.
template <class V, int THREADS>
struct LocalTeam {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  static constexpr bool ONE_WARP = THREADS == WARP;
  static constexpr int BINS = 4 * THREADS;

  Histogram<V, THREADS>& histogram;

  __device__ u32 thread() const { return threadIdx.x % THREADS; }
  __device__ u32 warp() const { return thread() / WARP; }
  __device__ u32 warps() const { return THREADS / WARP; }
  __device__ const LocalTeam& local() const { return *this; }

  __device__ void sync() const {
    if constexpr (ONE_WARP) __syncwarp();
    else __syncthreads();
  }

  // Reduces the pairs that the warps give, one each.
  template <class T, class Op> __device__ __forceinline__ Pair<T> reduce(Pair<T> ours, Op op, Over over) const {
    Pair<T> mine = {IDENTITY<T, Op>, IDENTITY<T, Op>};
    if constexpr (ONE_WARP) {
      return over == ALL_WARPS ? ours : mine;
    } else {
      __shared__ Pair<T> given[THREADS / WARP];
      if (lane_index() == 0) given[warp()] = ours;
      sync();
      if (lane_index() < (over == ALL_WARPS ? warps() : warp())) mine = given[lane_index()];
      sync();
      return reduce_lanes(mine, op);
    }
  }

  // This thread's four bins, once everyone has counted.
  __device__ Pack<u32, 4> totals() const {
    sync();
    return histogram.bins[thread()];
  }
};

// Blocks meet in global memory. What they write there before one grid barrier they read before the next, so
// two sets of pairs take turns. A histogram must also be cleared a barrier ahead, so three of those do.
template <class V, int THREADS>
struct GridTeam {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  static constexpr bool ONE_WARP = false;
  static constexpr int BINS = 4 * THREADS;

  LocalTeam<V, THREADS> block;
  u32* barrier;
  Pack<Position, 4>* histograms;  // [3][THREADS]
  Pair<u64>* pairs;               // [2][gridDim.x]
  u32 histogram_turn = 0, pair_turn = 0;

  __device__ GridTeam(Histogram<V, THREADS>& histogram, u32* barrier, Pack<Position, 4>* meeting)
      : block{histogram}, barrier(barrier), histograms(meeting),
        pairs(reinterpret_cast<Pair<u64>*>(meeting + 3 * THREADS)) {
    if (blockIdx.x == 0) histograms[threadIdx.x] = {};
    sync();
  }

  __device__ u32 thread() const { return blockIdx.x * THREADS + threadIdx.x; }
  __device__ u32 warp() const { return thread() / WARP; }
  __device__ u32 warps() const { return gridDim.x * block.warps(); }
  __device__ const LocalTeam<V, THREADS>& local() const { return block; }
  __device__ void sync() const { grid_sync(barrier); }

  template <class T, class Op> __device__ __forceinline__ Pair<T> reduce(Pair<T> ours, Op op, Over over) {
    Pair<u64>* given = pairs + (pair_turn ^= 1) * gridDim.x;
    const Pair<T> whole = block.reduce(ours, op, ALL_WARPS);
    if (threadIdx.x == 0) given[blockIdx.x] = {whole.first, whole.second};
    Pair<T> mine = block.reduce(ours, op, EARLIER_WARPS);
    if (lane_index() != 0) mine = {IDENTITY<T, Op>, IDENTITY<T, Op>};
    sync();
    for (u32 other = lane_index(); other < (over == ALL_WARPS ? gridDim.x : blockIdx.x); other += WARP) {
      mine = {op(mine.first, T(given[other].first)), op(mine.second, T(given[other].second))};
    }
    return reduce_lanes(mine, op);
  }

  __device__ Pack<Position, 4> totals() {
    const Pack<u32, 4> mine = block.totals();
    Pack<Position, 4>& total = histograms[histogram_turn * THREADS + threadIdx.x];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (mine.at[i]) atomicAdd(&total.at[i], Position(mine.at[i]));
    }
    histogram_turn = (histogram_turn + 1) % 3;
    if (blockIdx.x == 0) histograms[histogram_turn * THREADS + threadIdx.x] = {};
    sync();
    return total;
  }
};
