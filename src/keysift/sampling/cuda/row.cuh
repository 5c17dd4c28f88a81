// Vectorised loads from one row of logits or probabilities.
#pragma once
#include "cuda/include/half.cuh"

namespace ks::sampling {

// Views a row as aligned 16-byte vectors, with a few loose tokens before and after them. Its loads are plain ones: the
// compiler may move an `__ldg` ahead of the wait for the kernel that writes the row.
template <class T> struct Row {
  static constexpr int WIDTH = 16 / sizeof(T);
  using Values = Pack<f32, WIDTH>;

  const T* tokens;
  int length, head, vectors;

  __device__ Row(const T* tokens, int length)
      : tokens(tokens), length(length), head(min(length, int(-u32(reinterpret_cast<u64>(tokens)) % 16 / sizeof(T)))),
        vectors(u32(length - head) / WIDTH) {}

  __device__ f32 token(int index) const { return to_f32(tokens[index]); }

  // Past the end it gives the last vector again, so that a batch of loads needs no branch.
  __device__ uint4 vector(int number) const {
    return reinterpret_cast<const uint4*>(tokens + head)[u32(min(number, vectors - 1))];
  }

  __device__ int first_index(int vector) const { return head + vector * WIDTH; }

  // Returns this lane's loose token, of those before the vectors or after them, or at least `length` if it has none.
  __device__ int loose_index(bool takes_head, bool takes_tail) const {
    if (lane_index() < head) return takes_head ? lane_index() : length;
    return takes_tail ? first_index(vectors) + lane_index() - head : length;
  }

  __device__ static Values unpack(uint4 bits) {
    u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
    Values values;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      u32 word = words[j * 4 / WIDTH];
      if constexpr (is_same<T, f16>) values.at[j] = to_f32(f16{u16(j % 2 ? word >> 16 : word)});
      else if constexpr (is_same<T, bf16>) values.at[j] = __uint_as_float(j % 2 ? word & ~0xffffu : word << 16);
      else values.at[j] = __uint_as_float(word);
    }
    return values;
  }

  // Returns a vector's largest value, which is NaN only if all of them are.
  __device__ static f32 largest(uint4 bits) {
#if __CUDA_ARCH__ >= 800
    if constexpr (WIDTH == 8) {
      bits.x = larger_halves(larger_halves(bits.x, bits.y), larger_halves(bits.z, bits.w));
      return fmaxf(unpack(bits).at[0], unpack(bits).at[1]);
    }
#endif
    Values values = unpack(bits);
#pragma unroll
    for (int j = 1; j < WIDTH; ++j) values.at[0] = fmaxf(values.at[0], values.at[j]);
    return values.at[0];
  }

#if __CUDA_ARCH__ >= 800
  __device__ static u32 larger_halves(u32 a, u32 b) {
    if constexpr (is_same<T, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
};

template <int N> __device__ constexpr int width_of(const Pack<f32, N>&) { return N; }

}  // namespace ks::sampling
