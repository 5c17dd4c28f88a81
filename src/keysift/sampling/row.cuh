// Reading one row: once in full, and after that only where a summary says that large values lie.
#pragma once
#include "runtime/half.cuh"
#include "sampling/team.cuh"
#include "sampling/weights.cuh"

// A row as aligned 16-byte vectors. What the first and last ones hold beyond the row reads as NaN.
template <class T> struct Row {
  static constexpr int WIDTH = 16 / sizeof(T);
  using Values = Pack<f32, WIDTH>;

  const T* tokens;
  int length, skew, vectors;

  __device__ Row(const T* tokens, int length)
      : tokens(tokens), length(length), skew(reinterpret_cast<u64>(tokens) % 16 / sizeof(T)),
        vectors(ceil_div(length + skew, WIDTH)) {}

  __device__ int first_index(int vector) const { return vector * WIDTH - skew; }

  // Loads the vectors `where(0)` to `where(COUNT - 1)` at once, then calls `use(i, bits, first_index)` for each that
  // is below `end`.
  template <int COUNT, class Where, class Use> __device__ __forceinline__ void read(int end, Where where, Use use) const {
    uint4 bits[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      int first = first_index(where(i));
      if (where(i) < end && is_whole(first)) bits[i] = __ldg(reinterpret_cast<const uint4*>(tokens + first));
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (where(i) >= end) continue;
      int first = first_index(where(i));
      if (!is_whole(first)) bits[i] = read_edge(first);
      use(i, bits[i], first);
    }
  }

  __device__ static Values unpack(uint4 bits) {
    u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
    Values values;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      if constexpr (WIDTH == 4) values.at[j] = __uint_as_float(words[j]);
      else if constexpr (is_same<T, bf16>) values.at[j] = __uint_as_float(j % 2 ? words[j / 2] & ~0xffffu : words[j / 2] << 16);
      else values.at[j] = to_f32(T{u16(words[j / 2] >> j % 2 * 16)});
    }
    return values;
  }

  // The largest of `least` and a vector's numbers.
  __device__ static f32 largest(uint4 bits, f32 least) {
#if __CUDA_ARCH__ >= 800
    if constexpr (WIDTH == 8) {
      bits.x = larger_halves(larger_halves(bits.x, bits.y), larger_halves(bits.z, bits.w));
      Values values = unpack(bits);
      return fmaxf(least, fmaxf(values.at[0], values.at[1]));
    }
#endif
    Values values = unpack(bits);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) least = fmaxf(least, values.at[j]);
    return least;
  }

 private:
  __device__ bool is_whole(int first) const { return first >= 0 && first + WIDTH <= length; }

  __device__ uint4 read_edge(int first) const {
    constexpr int BITS = 8 * sizeof(T);
    u64 low = 0, high = 0;
#pragma unroll 1
    for (int at = first; at < first + WIDTH; ++at) {
      Bits<T> next = u32(at) < u32(length) ? reinterpret_cast<const Bits<T>*>(tokens)[at] : Bits<T>(~0u);
      low = low >> BITS | high << (64 - BITS);
      high = high >> BITS | u64(next) << (64 - BITS);
    }
    return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
  }

#if __CUDA_ARCH__ >= 800
  __device__ static u32 larger_halves(u32 a, u32 b) {
    if constexpr (is_same<T, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
};

constexpr int GROUPS = 4;
using GroupTops = Pack<f32, GROUPS>;

// Each thread owns up to 64 slots of `depth` vectors, and keeps the upper 16 bits of each slot's largest value.
// Consecutive tiles of 32 slots go to different blocks: likely tokens lie close together, and all blocks should get
// a like share of them. A thread touches only its own entries, so the summary needs no barrier.
template <class T> struct Summary {
  static constexpr int BATCH = 8;  // Slots per entry.

  const Row<T>& row;
  uint4* entries;
  int depth = 1, origin, pitch;

  // `memory` has room for `batches` entries per thread.
  __device__ Summary(const Row<T>& row, const Team& team, uint4* memory, int batches)
      : row(row), entries(memory + threadIdx.x) {
    while (batches * BATCH * THREADS * team.size * depth < row.vectors) depth *= 2;
    origin = (warp_index() * team.size + team.rank) * WARP * depth + lane_index();
    pitch = team.size * THREADS * depth;
  }

  // Reads the row and fills the summary. Returns the largest values of disjoint groups of this thread's tokens.
  __device__ GroupTops survey() {
    GroupTops groups;
#pragma unroll
    for (f32& top : groups.at) top = -infinity();
    uint4* entry = entries;
    for (int start = origin; start < row.vectors; start += BATCH * pitch, entry += THREADS) {
      f32 tops[BATCH];
#pragma unroll
      for (f32& top : tops) top = -infinity();
#pragma unroll 1
      for (int layer = 0; layer < depth; ++layer) {
        row.template read<BATCH>(
            row.vectors, [&](int i) { return start + layer * WARP + i * pitch; },
            [&](int i, uint4 bits, int) { tops[i] = Row<T>::largest(bits, tops[i]); });
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) groups.at[i % GROUPS] = fmaxf(groups.at[i % GROUPS], tops[i]);
      auto pair = [&](int i) { return __float_as_uint(tops[i]) >> 16 | upper_half(tops[i + 1]); };
      *entry = {pair(0), pair(2), pair(4), pair(6)};
    }
    return groups;
  }

  // Calls `use(values, first_index)` for this thread's vectors, but may skip those with no value of `least` or more.
  template <class Use> __device__ __forceinline__ void visit(f32 least, Use use) const {
    constexpr int COUNT = 4;
    for (u64 slots = slots_reaching(least); slots;) {
      int starts[COUNT];
#pragma unroll
      for (int& start : starts) {
        start = slots ? origin + (__ffsll(slots) - 1) * pitch : row.vectors;
        slots &= slots - 1;
      }
#pragma unroll 1
      for (int layer = 0; layer < depth; ++layer) {
        row.template read<COUNT>(
            row.vectors, [&](int i) { return starts[i] + layer * WARP; },
            [&](int, uint4 bits, int first) { use(Row<T>::unpack(bits), first); });
      }
    }
    __syncwarp();
  }

 private:
  __device__ static u32 upper_half(f32 x) { return __float_as_uint(x) & ~0xffffu; }

  // Dropping low bits never reverses the order of two floats, so no slot is missed.
  __device__ u64 slots_reaching(f32 least) const {
    f32 coarse = __uint_as_float(upper_half(least));
    u64 slots = 0;
    for (int batch = 0; origin + batch * BATCH * pitch < row.vectors; ++batch) {
      auto tops = Row<bf16>::unpack(entries[batch * THREADS]);
      u32 reached = 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) reached |= tops.at[i] >= coarse ? 1u << i : 0;
      slots |= u64(reached) << batch * BATCH;
    }
    return slots;
  }
};
