// Reading one row: once in full, and after that only where a summary says that large values lie.
#pragma once
#include "cuda/include/half.cuh"
#include "sampling/team.cuh"
#include "sampling/weights.cuh"

// A row as aligned 16-byte vectors, with a few loose tokens before and after them. Its loads are plain ones: the
// compiler may move an `__ldg` ahead of the wait for the kernel that writes the row.
template <class T> struct Row {
  static constexpr int WIDTH = 16 / sizeof(T);
  using Values = Pack<f32, WIDTH>;

  const T* tokens;
  int length, head, vectors;

  __device__ Row(const T* tokens, int length)
      : tokens(tokens), length(length), head(min(length, int(-u32(reinterpret_cast<u64>(tokens)) % 16 / sizeof(T)))),
        vectors(u32(length - head) / WIDTH) {}

  __device__ f32 token(int index) const {
    return to_f32(tokens[index]);
  }

  // Past the end it gives the last vector again, so that a batch of loads needs no branch.
  __device__ uint4 vector(int number) const {
    return reinterpret_cast<const uint4*>(tokens + head)[u32(min(number, vectors - 1))];
  }

  __device__ int first_index(int vector) const { return head + vector * WIDTH; }

  // For a warp that takes the loose tokens before the vectors or after them, this lane's; else `length` or more.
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

  // NaN only if all are.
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

constexpr int GROUPS = 4;
using GroupTops = Pack<f32, GROUPS>;

// Each thread owns up to 64 slots of `depth` vectors, and keeps the upper 16 bits of each slot's largest value.
// Consecutive tiles of 32 slots go to different blocks: likely tokens lie close together, and all blocks should get
// a like share of them. A thread touches only its own entries, so the summary needs no barrier.
template <class T> struct Summary {
  static constexpr int BATCH = 8;  // Slots per entry.

  const Row<T>& row;
  uint4* entries;
  int depth = 1, origin, pitch, loose;
  f32 own_top;

  // `memory` has room for `batches` entries per thread.
  __device__ Summary(const Row<T>& row, const Team& team, uint4* memory, int batches)
      : row(row), entries(memory + threadIdx.x), loose(row.loose_index(team.warp() == 1, team.warp() == 1)) {
#pragma unroll 1
    while (batches * BATCH * THREADS * team.size * depth < row.vectors) depth *= 2;
    origin = (warp_index() * team.size + team.rank) * WARP * depth + lane_index();
    pitch = team.size * THREADS * depth;
  }

  // Reads the row and fills the summary. Returns the largest values of disjoint groups of this thread's tokens.
  __device__ __forceinline__ GroupTops survey() {
    GroupTops groups = {{-infinity(), -infinity(), -infinity(), -infinity()}};
    f32 loose_value = loose < row.length ? row.token(loose) : -infinity();
    uint4* entry = entries;
#pragma unroll 1
    for (int start = origin; start - lane_index() < row.vectors; start += BATCH * pitch, entry += THREADS) {
      f32 tops[BATCH];
#pragma unroll
      for (f32& top : tops) top = -infinity();
#pragma unroll 1
      for (int layer = 0; layer < depth; ++layer) {
        int first = start + layer * WARP;
        uint4 bits[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) bits[i] = row.vector(first + i * pitch);
        __syncwarp();  // Or the compiler starts half of the loads only once the others have arrived.
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          f32 top = fmaxf(tops[i], Row<T>::largest(bits[i]));
          tops[i] = first + i * pitch < row.vectors ? top : tops[i];
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) groups.at[i % GROUPS] = fmaxf(groups.at[i % GROUPS], tops[i]);
      auto pair = [&](int i) { return __byte_perm(__float_as_uint(tops[i]), __float_as_uint(tops[i + 4]), 0x7632); };
      *entry = {pair(0), pair(1), pair(2), pair(3)};
    }
    groups.at[GROUPS - 1] = fmaxf(groups.at[GROUPS - 1], loose_value);
    own_top = fmaxf(fmaxf(groups.at[0], groups.at[1]), fmaxf(groups.at[2], groups.at[3]));
    return groups;
  }

  // Calls `use(values, first_index)` for this thread's tokens, a pack at a time, but may skip those below `least`.
  template <class Use> __device__ __forceinline__ void visit(f32 least, Use use) const {
    constexpr int COUNT = 4;
    u64 wanted = own_top >= least ? slots_reaching(least) : 0;
#pragma unroll 1
    for (int first = origin; wanted && first < origin + depth * WARP; first += WARP) {
#pragma unroll 1
      for (u64 slots = wanted; slots;) {
        int numbers[COUNT];
        uint4 bits[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          numbers[i] = first + __popcll((slots - 1) & ~slots) * pitch;  // With none left, slot 64 is past the end.
          bits[i] = row.vector(numbers[i]);
          slots &= slots - 1;
        }
        // A queue rather than an unrolled loop: a short call spends its time fetching instructions.
#pragma unroll 1
        while (numbers[0] < row.vectors) {
          use(Row<T>::unpack(bits[0]), row.first_index(numbers[0]));
#pragma unroll
          for (int i = 1; i < COUNT; ++i) numbers[i - 1] = numbers[i], bits[i - 1] = bits[i];
          numbers[COUNT - 1] = row.vectors;
        }
      }
    }
    if (loose < row.length) use(Pack<f32, 1>{{row.token(loose)}}, loose);
    __syncwarp();
  }

 private:
  // Dropping low bits never reverses the order of two floats, so no slot is missed.
  __device__ u64 slots_reaching(f32 least) const {
    u32 coarse = __byte_perm(__float_as_uint(least), 0, 0x3232);
    u64 slots = 0;
#pragma unroll 1
    for (int batch = 0; origin + batch * BATCH * pitch < row.vectors; ++batch) {
      uint4 entry = entries[batch * THREADS];
      u32 reached = (at_least(entry.x, coarse) & 0x100001) | (at_least(entry.y, coarse) & 0x200002) |
                    (at_least(entry.z, coarse) & 0x400004) | (at_least(entry.w, coarse) & 0x800008);
      slots |= u64((reached | reached >> 16) & 0xff) << batch * BATCH;
    }
    return slots;
  }

  // Compares two pairs of bfloat16, and fills each half with its answer.
  __device__ static u32 at_least(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
    asm("set.ge.u32.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    auto half = [&](int shift) { return to_f32(bf16{u16(a >> shift)}) >= to_f32(bf16{u16(b >> shift)}); };
    return (half(0) ? 0xffffu : 0) | (half(16) ? 0xffff0000u : 0);
#endif
  }
};

template <int N> __device__ constexpr int width_of(const Pack<f32, N>&) { return N; }
