// Ordering between blocks and between kernels. Before sm_90, a cluster is one block and kernels never overlap.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

#ifdef __CUDA_ARCH__
// Call this in every loop that waits for another thread.
__device__ __forceinline__ void spin() { asm volatile("" ::: "memory"); }

__device__ __forceinline__ u32 load_acquire(const u32* address) {
  u32 value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ u32 add_release(u32* address, u32 addend) {
  u32 before;
  asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(address), "r"(addend) : "memory");
  return before;
}
#else
inline u32 add_release(u32* address, u32 addend) { return __threadfence(), atomicAdd(address, addend); }
#endif

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ int cluster_rank() { return __clusterRelativeBlockRank(); }
__device__ __forceinline__ int cluster_size() { return __clusterSizeInBlocks(); }

// A barrier for all threads of the cluster. One must pass before the first access to another block's shared
// memory, and one after the last.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// The same shared variable in another block of the cluster.
template <class T> __device__ __forceinline__ T* cluster_map(T* shared, int rank) {
  return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
}

// A kernel launched with `pdl` waits here until the previous one has ended and its writes are visible.
__device__ __forceinline__ void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Once every block has called this or ended, a next kernel launched with `pdl` may start.
__device__ __forceinline__ void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
#elif defined(__CUDA_ARCH__)
__device__ __forceinline__ int cluster_rank() { return 0; }
__device__ __forceinline__ int cluster_size() { return 1; }
__device__ __forceinline__ void cluster_sync() { __syncthreads(); }
template <class T> __device__ __forceinline__ T* cluster_map(T* shared, int) { return shared; }
__device__ __forceinline__ void pdl_wait() {}
__device__ __forceinline__ void pdl_launch_dependents() {}
#endif

// A barrier for all threads of a cooperative grid that share a `blockIdx.y`. It has two halves, between which a block
// may do work that does not depend on the others. `*barrier` starts as zero and needs no reset: the arrivals add up to
// 2^31, so the last one flips the top bit and restores the others. A grid of one block or one cluster ignores it.
__device__ __forceinline__ u32 grid_arrive(u32* barrier) {
  if (gridDim.x == cluster_size()) return 0;
  __syncthreads();
  u32 share = blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1;
  return threadIdx.x == 0 ? add_release(barrier, share) : 0;
}

// An acquire empties the multiprocessor's cache under the blocks that are still at work, so a long wait does without.
// A whole warp waits, so that it cannot leave the barrier with its lanes apart.
__device__ __forceinline__ void grid_wait(u32* barrier, u32 arrival) {
  if (gridDim.x == 1) return __syncthreads();
  if (gridDim.x == cluster_size()) return cluster_sync();
  if (warp_index() == 0) {
    auto waits = [&](u32 now) { return __any_sync(ALL_LANES, threadIdx.x == 0 && !((now ^ arrival) & 0x80000000u)); };
    for (int polls = 0; waits(load_acquire(barrier)); ++polls) {
      do spin();
      while (polls >= 4 && waits(*static_cast<volatile u32*>(barrier)));
    }
  }
  __syncthreads();
}

__device__ __forceinline__ void grid_sync(u32* barrier) { grid_wait(barrier, grid_arrive(barrier)); }

}  // namespace ks
