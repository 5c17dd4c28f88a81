// Reductions and scans across a warp or a block. Every thread of the group must make the call.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

struct Plus {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Min {
  template <class T> __device__ T operator()(T a, T b) const { return b < a ? b : a; }
};
struct Max {
  template <class T> __device__ T operator()(T a, T b) const { return a < b ? b : a; }
};

// The result reaches every lane.
template <class T, class Op> __device__ __forceinline__ T warp_reduce(T value, Op op) {
#if __CUDA_ARCH__ >= 800
  constexpr bool word = is_same<T, u32> || is_same<T, i32>;
  if constexpr (word && is_same<Op, Plus>) return __reduce_add_sync(ALL_LANES, value);
  if constexpr (word && is_same<Op, Min>) return __reduce_min_sync(ALL_LANES, value);
  if constexpr (word && is_same<Op, Max>) return __reduce_max_sync(ALL_LANES, value);
#endif
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) value = op(value, T(__shfl_xor_sync(ALL_LANES, value, step)));
  return value;
}

// Sums 64-bit words with three 32-bit reductions, which are single instructions from sm_80 on.
__device__ __forceinline__ u64 warp_sum_u64(u64 value) {
  u64 low = warp_reduce(u32(value) & 0xffffff, Plus()), middle = warp_reduce(u32(value >> 24) & 0xffffff, Plus());
  return low + (middle << 24) + (u64(warp_reduce(u32(value >> 48), Plus())) << 48);
}

template <class T> __device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    T below = __shfl_up_sync(ALL_LANES, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

// The block's calls take WARP elements of shared `scratch`, and need a __syncthreads before it is used again.
// The result reaches every thread.
template <class T, class Op> __device__ __forceinline__ T block_reduce(T value, T identity, Op op, T* scratch) {
  value = warp_reduce(value, op);
  if (lane_index() == 0) scratch[warp_index()] = value;
  __syncthreads();
  return warp_reduce(lane_index() < blockDim.x / WARP ? scratch[lane_index()] : identity, op);
}

template <class T> struct Scanned {
  T before;  // The sum over the threads before this one.
  T total;
};

template <class T> __device__ __forceinline__ Scanned<T> block_scan(T value, T* scratch) {
  T inclusive = warp_inclusive_sum(value);
  if (lane_index() == WARP - 1) scratch[warp_index()] = inclusive;
  __syncthreads();
  T of_warp = lane_index() < blockDim.x / WARP ? scratch[lane_index()] : T(0);
  T through_warp = warp_inclusive_sum(of_warp);
  T before_warp = __shfl_sync(ALL_LANES, through_warp - of_warp, warp_index());
  return {T(before_warp + inclusive - value), T(__shfl_sync(ALL_LANES, through_warp, WARP - 1))};
}

// Lays the threads' amounts end to end, to find the thread that covers a point. This is cheaper than `block_scan`,
// because only the warp that covers the point scans its lanes.
template <int THREADS> struct LazyBlockScan {
  u64 own, of_warp, before_warp, total;

  __device__ LazyBlockScan(u64 own, u64* scratch) : own(own), of_warp(warp_sum_u64(own)) {
    if (lane_index() == 0) scratch[warp_index()] = of_warp;
    __syncthreads();
    u64 of_lane = lane_index() < THREADS / WARP ? scratch[lane_index()] : 0;
    before_warp = warp_sum_u64(lane_index() < warp_index() ? of_lane : 0);
    total = warp_sum_u64(of_lane);
  }

  // Returns how far into this thread's amount a point lies, or at least `own` if it lies elsewhere.
  __device__ u64 offset_of(u64 point) const {
    if (point - before_warp >= of_warp) return own;
    return point - before_warp - (warp_inclusive_sum(own) - own);
  }
};

}  // namespace ks
