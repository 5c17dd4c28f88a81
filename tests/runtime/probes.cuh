// Small kernels that exercise the shared device code.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/half.cuh"
#include "cuda/include/order.cuh"
#include "cuda/include/sync.cuh"

using namespace ks;

template <class In, class Out> struct RoundTrip {
  const In* values;
  Out* there;
  In* back;
  i64 count;
};

template <class T> __global__ void rank_values(RoundTrip<Bits<T>, Bits<T>> trip) {
  if (i64 i = thread_in_grid(); i < trip.count) trip.back[i] = from_ordered<T>(trip.there[i] = ordered<T>(trip.values[i]));
}

template <class T> __global__ void narrow(RoundTrip<f32, T> trip) {
  if (i64 i = thread_in_grid(); i < trip.count) trip.back[i] = to_f32(trip.there[i] = from_f32<T>(trip.values[i]));
}

struct Sums {
  const i64* values;
  i64* before;
  i64* totals;
  u32* barrier;
};

// Block sums meet in shared memory across a cluster, or in global memory across the grid.
template <bool CLUSTER> __global__ void sum_blocks(Sums sums) {
  pdl_wait();
  __shared__ i64 total;
  i64* scratch = dynamic_shared<i64>();
  Scanned<i64> scanned = block_scan(sums.values[thread_in_grid()], scratch);
  __syncthreads();
  i64 reduced = block_reduce(sums.values[thread_in_grid()], 0ll, Plus(), scratch);
  if (threadIdx.x == 0) total = scanned.total, sums.totals[blockIdx.x] = reduced;
  CLUSTER ? cluster_sync() : grid_sync(sums.barrier);
  for (int block = 0; block < (CLUSTER ? cluster_rank() : blockIdx.x); ++block)
    scanned.before += CLUSTER ? *cluster_map(&total, block) : sums.totals[block];
  sums.before[thread_in_grid()] = scanned.before;
  CLUSTER ? cluster_sync() : grid_sync(sums.barrier);
}
