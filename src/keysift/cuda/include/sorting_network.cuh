// Sorting networks on words in registers: Batcher's odd-even merge sort in a thread, and bitonic merges across lanes.
//
// A list is spread over LANES adjacent lanes, a power of two, of which the first holds the N least words. The whole
// warp calls. The compiler drops the comparisons whose results nobody reads.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

template <class Word> __device__ __forceinline__ void put_in_order(Word& a, Word& b) {
  const Word least = min(a, b);
  b = max(a, b);
  a = least;
}

#ifdef __CUDA_ARCH__
__constant__ u32 PLUS_ONE = 1, MINUS_ONE = -1;  // The host could change these, so the compiler must multiply by them.

// A network keeps the pipeline for comparisons full, so the greater word comes from the idle one for multiply-adds.
__device__ __forceinline__ void put_in_order(u32& a, u32& b) {
  const u32 least = min(a, b);
  b = least * MINUS_ONE + (a * PLUS_ONE + b);
  a = least;
}
#endif

template <int RUN = 1, int APART = 1, class Word, int N>
__device__ __forceinline__ void network_sort(Word (&words)[N]) {
  if constexpr (RUN < N) {
#pragma unroll
    for (int i = APART % RUN; i + APART < N; ++i) {
      if ((i - APART % RUN) / APART % 2 == 0 && i / (2 * RUN) == (i + APART) / (2 * RUN)) {
        put_in_order(words[i], words[i + APART]);
      }
    }
    network_sort<APART == 1 ? 2 * RUN : RUN, APART == 1 ? 2 * RUN : APART / 2>(words);
  }
}

__device__ __forceinline__ u32 min_or_max(u32 a, u32 b, bool wants_max) { return wants_max ? max(a, b) : min(a, b); }

// Sorts a bitonic list.
template <int LANES, int N> __device__ __forceinline__ void bitonic_merge(u32 (&words)[N]) {
#pragma unroll
  for (int apart = LANES / 2; apart; apart /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 other = __shfl_xor_sync(ALL_LANES, words[i], apart);
      words[i] = min_or_max(words[i], other, threadIdx.x & apart);
    }
  }
#pragma unroll
  for (int apart = N / 2; apart; apart /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!(i & apart)) put_in_order(words[i], words[i + apart]);
    }
  }
}

template <int LANES, int N> __device__ __forceinline__ void bitonic_sort(u32 (&words)[N]) {
  if constexpr (LANES == 1) {
    network_sort(words);
  } else {
    bitonic_sort<LANES / 2>(words);
    u32 others[N];
#pragma unroll
    for (int i = 0; i < N; ++i) others[i] = __shfl_xor_sync(ALL_LANES, words[N - 1 - i], LANES - 1);
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = min_or_max(words[i], others[i], threadIdx.x & LANES / 2);
    bitonic_merge<LANES / 2>(words);
  }
}

// Leaves in `best` the least words of two sorted lists. The second is the `others` of the lanes `apart` from these.
template <int LANES, int N, int M>
__device__ __forceinline__ void bitonic_keep_least(u32 (&best)[N], const u32 (&others)[M], int apart = 0) {
  static_assert(N == M || (N < M && LANES == 1));
  u32 mirrored[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    mirrored[i] = others[N - 1 - i];
    if (LANES > 1 || apart) mirrored[i] = __shfl_xor_sync(ALL_LANES, mirrored[i], apart | (LANES - 1));
  }
#pragma unroll
  for (int i = 0; i < N; ++i) best[i] = min(best[i], mirrored[i]);
  bitonic_merge<LANES>(best);
}

}  // namespace ks
