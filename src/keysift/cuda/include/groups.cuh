// Thread groups with one interface, so that an algorithm is written once for a warp, a block and a cooperative grid.
// All threads of a group make each call together. `local()` is the part of the group that shares memory.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"

namespace ks {

// A group reduces two values in one step.
template <class T> struct TwoValues {
  T first, second;
};

template <class T, class Op> constexpr T UNSIGNED_IDENTITY = is_same<Op, Min> ? ~T(0) : T(0);

template <class T, class Op> __device__ __forceinline__ TwoValues<T> reduce_lanes(TwoValues<T> mine, Op op) {
  return {warp_reduce(mine.first, op), warp_reduce(mine.second, op)};
}

// Reducing over the earlier warps gives an exclusive scan.
enum WarpScope { ALL_WARPS, EARLIER_WARPS };

template <int THREADS> struct LocalGroup {
  static_assert(THREADS % WARP == 0 && THREADS / WARP <= WARP, "`reduce` gives a lane to each warp");
  static constexpr bool ONE_WARP = THREADS == WARP;

  __device__ u32 thread_rank() const { return threadIdx.x % THREADS; }
  __device__ u32 warp_rank() const { return thread_rank() / WARP; }
  __device__ u32 warps() const { return THREADS / WARP; }
  __device__ LocalGroup local() const { return {}; }

  __device__ void sync() const {
    if constexpr (ONE_WARP) __syncwarp();
    else __syncthreads();
  }

  // Reduces unsigned values on which each warp's lanes agree. The second barrier frees `given` for the next call.
  template <class T, class Op>
  __device__ __forceinline__ TwoValues<T> reduce(TwoValues<T> ours, Op op, WarpScope scope) const {
    TwoValues<T> mine = {UNSIGNED_IDENTITY<T, Op>, UNSIGNED_IDENTITY<T, Op>};
    if constexpr (ONE_WARP) {
      return scope == ALL_WARPS ? ours : mine;
    } else {
      __shared__ TwoValues<T> given[THREADS / WARP];
      if (lane_index() == 0) given[warp_rank()] = ours;
      sync();
      if (lane_index() < (scope == ALL_WARPS ? warps() : warp_rank())) mine = given[lane_index()];
      sync();
      return reduce_lanes(mine, op);
    }
  }
};

using WarpGroup = LocalGroup<WARP>;
template <int THREADS> using BlockGroup = LocalGroup<THREADS>;

// Blocks exchange values in global memory. What they write before one grid barrier they read before the next, so
// two sets of partial results take turns.
template <int THREADS> struct GridGroup {
  static constexpr bool ONE_WARP = false;
  static constexpr int SCRATCH_BYTES_PER_BLOCK = 2 * sizeof(TwoValues<u64>);

  u32* barrier;  // It starts as zero.
  TwoValues<u64>* scratch;
  u32 turn = 0;

  __device__ u32 thread_rank() const { return blockIdx.x * THREADS + threadIdx.x; }
  __device__ u32 warp_rank() const { return thread_rank() / WARP; }
  __device__ u32 warps() const { return gridDim.x * local().warps(); }
  __device__ BlockGroup<THREADS> local() const { return {}; }
  __device__ void sync() const { grid_sync(barrier); }

  template <class T, class Op>
  __device__ __forceinline__ TwoValues<T> reduce(TwoValues<T> ours, Op op, WarpScope scope) {
    TwoValues<u64>* given = scratch + (turn ^= 1) * gridDim.x;
    const TwoValues<T> whole = local().reduce(ours, op, ALL_WARPS);
    if (threadIdx.x == 0) given[blockIdx.x] = {whole.first, whole.second};
    TwoValues<T> mine = local().reduce(ours, op, EARLIER_WARPS);
    if (lane_index() != 0) mine = {UNSIGNED_IDENTITY<T, Op>, UNSIGNED_IDENTITY<T, Op>};
    sync();
    for (u32 other = lane_index(); other < (scope == ALL_WARPS ? gridDim.x : blockIdx.x); other += WARP) {
      mine = {op(mine.first, T(given[other].first)), op(mine.second, T(given[other].second))};
    }
    return reduce_lanes(mine, op);
  }
};

}  // namespace ks
