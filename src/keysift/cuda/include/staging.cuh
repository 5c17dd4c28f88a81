// Staging: a block copies between global and shared memory, 16 bytes at a time, with `cp.async` from sm_80 on.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

template <class T> constexpr int PER_VECTOR = 16 / sizeof(T);

// A run of an array, and the vectors that cover it, from one multiple of ALIGNMENT bytes to another.
template <class T, int ALIGNMENT> struct StagedRun {
  const T* begin;
  int count, skew, vectors;
  bool vectors_inside;  // Whether they lie wholly inside the array, so that they may be read.

  __device__ __forceinline__ StagedRun(const T* array, i64 length, i64 first, int count)
      : begin(array + first), count(count), skew(count ? u64(begin) % ALIGNMENT / sizeof(T) : 0) {
    vectors = ceil_div<u32>(skew + count, ALIGNMENT / sizeof(T)) * (ALIGNMENT / 16);
    vectors_inside = first >= skew && first + (vectors * PER_VECTOR<T> - skew) <= length;
  }

  __device__ __forceinline__ const uint4* first_vector() const { return reinterpret_cast<const uint4*>(begin - skew); }
};

// Copies the vectors of `a`, and after them those of `b`, to `shared`. The runs have at most MOST elements in all.
// They are visible after the next `finish_staging`.
template <int THREADS, int MOST, class T, int ALIGNMENT>
__device__ __forceinline__ void start_staging(T* shared, const StagedRun<T, ALIGNMENT>& a,
                                              const StagedRun<T, ALIGNMENT>& b) {
  if (a.vectors_inside && b.vectors_inside) {
    uint4* target = reinterpret_cast<uint4*>(shared) + threadIdx.x;
    const uint4 *from_a = a.first_vector() + threadIdx.x, *from_b = b.first_vector() - a.vectors + threadIdx.x;
    const int a_left = a.vectors - threadIdx.x, left = a_left + b.vectors;
#pragma unroll
    for (int i = 0; i < MOST / PER_VECTOR<T> + 3 * ALIGNMENT / 16; i += THREADS) {
      const uint4* source = (i < a_left ? from_a : from_b) + i;
#if __CUDA_ARCH__ >= 800
      const u32 address = __cvta_generic_to_shared(target + i);
      if (i < left) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
#else
      if (i < left) target[i] = *source;
#endif
    }
  } else {
    T* b_target = shared + a.vectors * PER_VECTOR<T> + b.skew;
#pragma unroll 4
    for (int i = threadIdx.x; i < a.count + b.count; i += THREADS) {
      const int j = i - a.count;
      *(j < 0 ? shared + a.skew + i : b_target + j) = __ldg(j < 0 ? a.begin + i : b.begin + j);
    }
  }
}

// Waits at a barrier, past which all that was staged is visible.
__device__ __forceinline__ void finish_staging() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Sets `target[i] = convert(shared[i], i)` for `i` below `count`, which is at most MOST. Both are aligned to 16 bytes.
template <int THREADS, int MOST, class To, class From, class Convert>
__device__ __forceinline__ void store_staged(To* target, const From* shared, int count, Convert convert) {
  constexpr int VECTOR = PER_VECTOR<To>;
#pragma unroll
  for (int step = 0; step < MOST; step += THREADS * VECTOR) {
    const int i = step + threadIdx.x * VECTOR;
    if (i + VECTOR <= count) {
      const auto from = *reinterpret_cast<const Pack<From, VECTOR>*>(shared + i);
      Pack<To, VECTOR> to;
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) to.at[j] = convert(from.at[j], i + j);
      *reinterpret_cast<uint4*>(target + i) = bit_cast<uint4>(to);
    }
  }
  const int last = count / VECTOR * VECTOR + threadIdx.x;
  if (last < count) target[last] = convert(shared[last], last);
}

}  // namespace ks
