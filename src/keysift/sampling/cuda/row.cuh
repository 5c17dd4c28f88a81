// Vectorised loads from one row of logits or probabilities.
#pragma once
#include "cuda/include/half.cuh"

namespace ks::sampling {

// A row hands out the tokens of a vector as one of these two types.
template <int WIDTH> struct ComputedTokens {
  Pack<f32, WIDTH> numbers;

  __device__ Pack<f32, WIDTH> values() const { return numbers; }
  __device__ f32 largest() const {
    f32 most = numbers.at[0];
#pragma unroll
    for (int j = 1; j < WIDTH; ++j) most = fmaxf(most, numbers.at[j]);
    return most;
  }
};

template <class T> struct StoredTokens {
  static constexpr int WIDTH = 16 / sizeof(T);
  uint4 bits;

  __device__ Pack<f32, WIDTH> values() const {
    u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
    Pack<f32, WIDTH> values;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      u32 word = words[j * 4 / WIDTH];
      if constexpr (is_same<T, f16>) values.at[j] = to_f32(f16{u16(j % 2 ? word >> 16 : word)});
      else if constexpr (is_same<T, bf16>) values.at[j] = __uint_as_float(j % 2 ? word & ~0xffffu : word << 16);
      else values.at[j] = __uint_as_float(word);
    }
    return values;
  }

  // Returns the largest value, which is NaN only if all of them are.
  __device__ f32 largest() const {
#if __CUDA_ARCH__ >= 800
    if constexpr (WIDTH == 8) {
      auto pair = StoredTokens{{larger_halves(larger_halves(bits.x, bits.y), larger_halves(bits.z, bits.w))}}.values();
      return fmaxf(pair.at[0], pair.at[1]);
    }
#endif
    return ComputedTokens<WIDTH>{values()}.largest();
  }

#if __CUDA_ARCH__ >= 800
  __device__ static u32 larger_halves(u32 a, u32 b) {
    if constexpr (is_same<T, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
};

// Views a row as aligned 16-byte vectors, with a few loose tokens before and after them. Its loads are plain ones: the
// compiler may move an `__ldg` ahead of the wait for the kernel that writes the row.
// The rows that derive from it replace `token`, `vector`, which only starts loads, and `decode`, which uses them.
template <class T> struct Row {
  static constexpr int WIDTH = 16 / sizeof(T);
  static constexpr int LOADS = 8;  // A thread has the registers for so many vectors in flight.
  // As a float32, every value ends in so many zeros.
  static constexpr int ZERO_BITS = is_same<T, bf16> ? 16 : is_same<T, f16> ? 13 : 0;
  using Vector = uint4;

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

  // The vector must lie within the row.
  __device__ StoredTokens<T> decode(uint4 bits, int) const { return {bits}; }

  __device__ int first_index(int vector) const { return head + vector * WIDTH; }

  // Returns this lane's loose token, of those before the vectors or after them, or at least `length` if it has none.
  __device__ int loose_index(bool takes_head, bool takes_tail) const {
    if (lane_index() < head) return takes_head ? lane_index() : length;
    return takes_tail ? first_index(vectors) + lane_index() - head : length;
  }
};

template <int N> __device__ constexpr int width_of(const Pack<f32, N>&) { return N; }

// Returns an element by a chain of selects, since an index that varies would move the pack to local memory.
template <class T, int N> __device__ __forceinline__ T element(const Pack<T, N>& pack, int index) {
  T chosen = pack.at[0];
#pragma unroll
  for (int j = 1; j < N; ++j) chosen = j == index ? pack.at[j] : chosen;
  return chosen;
}

}  // namespace ks::sampling
