// Hints to the compiler and the cache. None changes a result.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

// Starts to fetch the line that holds this address.
__device__ __forceinline__ void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Keeps an address in registers, where the compiler would work it out anew for each guarded load.
template <class T> __device__ __forceinline__ T* opaque(T* address) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(address));
#endif
  return address;
}

// The warp's number, in a form that shows the compiler that the lanes agree, and so stay together.
__device__ __forceinline__ int uniform_warp() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

}  // namespace ks
