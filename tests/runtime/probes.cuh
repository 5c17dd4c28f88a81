// Small kernels that exercise the shared device code.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/half.cuh"
#include "cuda/include/order.cuh"
#include "cuda/include/sync.cuh"

template <class T> __global__ void rank_values(const Bits<T>* values, Bits<T>* ranks, Bits<T>* back, i64 count) {
  if (i64 i = thread_in_grid(); i < count) back[i] = from_ordered<T>(ranks[i] = ordered<T>(values[i]));
}

template <class T> __global__ void narrow(const f32* values, T* narrowed, f32* widened, i64 count) {
  if (i64 i = thread_in_grid(); i < count) widened[i] = to_f32(narrowed[i] = from_f32<T>(values[i]));
}

struct Sums {
  const i64* values;
  i64* before;
  i64* totals;
};

// Block sums meet in shared memory across a cluster, or in global memory across the grid.
template <bool CLUSTER> __global__ void sum_blocks(Sums sums, u32* barrier) {
  await_previous_kernel();
  __shared__ i64 total;
  i64* scratch = dynamic_shared<i64>();
  Scanned<i64> scanned = block_scan(sums.values[thread_in_grid()], scratch);
  __syncthreads();
  i64 reduced = block_reduce(sums.values[thread_in_grid()], 0ll, Plus(), scratch);
  if (threadIdx.x == 0) total = scanned.total, sums.totals[blockIdx.x] = reduced;
  CLUSTER ? cluster_sync() : grid_sync(barrier);
  for (int block = 0; block < (CLUSTER ? cluster_rank() : blockIdx.x); ++block)
    scanned.before += CLUSTER ? *cluster_map(&total, block) : sums.totals[block];
  sums.before[thread_in_grid()] = scanned.before;
  CLUSTER ? cluster_sync() : grid_sync(barrier);
}
