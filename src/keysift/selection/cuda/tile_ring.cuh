// Multistage `cp.async` staging of one long row, and the comparison of its scores with a threshold.
#pragma once
#include "cuda/include/precedes.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

// A ring of tiles in shared memory. A thread looks at 64 adjacent bytes of each, whose vectors are swizzled.
template <class V, int THREADS, int STAGES> struct TileRing {
  using Score = typename V::Score;
  static constexpr u32 VECTOR = 16 / sizeof(Score), SCORES = 4 * VECTOR, TILE = SCORES * THREADS;
  static_assert(SCORES * sizeof(Score) == STREAM_THREAD_BYTES);
  using Mask = Conditional<(SCORES > 32), u64, u32>;
  using Vector = Pack<Score, VECTOR>;

  Vector* ring;
  const Score* cells;  // They start at the aligned address at or before the row's.
  u32 lead, end;

  __device__ explicit TileRing(const Row<V>& row)
      : ring(dynamic_shared<Vector>()), lead(u64(row.address(0)) % 16 / sizeof(Score)), end(lead + row.length) {
    cells = row.address(0) - lead;
  }

  // Starts to copy the warp's part of a tile, as one group of `cp.async`, which is empty past the row's end.
  __device__ __forceinline__ void fetch(u32 tile, u32 stage) const {
    const u32 first = tile * TILE + warp_index() * WARP * SCORES, mine = first + lane_index() * VECTOR;
    Vector* const target = ring + 4 * (stage * THREADS + warp_index() * WARP) + (lane_index() ^ lane_index() / 8);
    if (first >= lead && first + WARP * SCORES <= end) {
#pragma unroll
      for (u32 i = 0; i < 4 * WARP; i += WARP) copy(target + i, cells + mine + i * VECTOR);
    } else if (first < end) {
#pragma unroll 1
      for (u32 i = 0, cell = mine; i < 4 * WARP && cell < end; i += WARP, cell += WARP * VECTOR) {
        if (cell >= lead && cell + VECTOR <= end) {
          copy(target + i, cells + cell);
        } else {
#pragma unroll
          for (u32 j = 0; j < VECTOR; ++j) target[i].at[j] = cell + j >= lead && cell + j < end ? cells[cell + j] : 0;
        }
      }
    }
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  __device__ __forceinline__ static void copy(Vector* target, const Score* source) {
#if __CUDA_ARCH__ >= 800
    const u32 address = __cvta_generic_to_shared(target);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
#else
    *target = *reinterpret_cast<const Vector*>(source);
#endif
  }

  __device__ __forceinline__ static void wait_for_oldest() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
#endif
    __syncwarp();
  }

  __device__ __forceinline__ static u32 swizzle() { return threadIdx.x / 2 % 4; }
  __device__ __forceinline__ const Vector* mine(u32 stage) const { return ring + 4 * (stage * THREADS + threadIdx.x); }

  __device__ __forceinline__ Score score(u32 stage, u32 i) const {
    return reinterpret_cast<const Score*>(mine(stage))[i ^ swizzle() * VECTOR];
  }

  // Says which of the SCORES cells from `first` on belong to the row.
  __device__ __forceinline__ Mask existing(u32 first) const {
    constexpr Mask ALL = ~Mask(0) >> (8 * sizeof(Mask) - SCORES);
    if (first >= lead && first + SCORES <= end) return ALL;
    return first >= end ? 0 : ALL >> (SCORES - min(end - first, SCORES)) & ALL << (first ? 0 : lead);
  }

  // Says which of the thread's scores are better than `bound`, which is no NaN.
  __device__ __forceinline__ Mask better_than(Score bound, u32 stage) const {
    using T = typename V::Type;
    Mask mask = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const Vector vector = mine(stage)[i ^ swizzle()];
#if __CUDA_ARCH__ >= 900
      if constexpr (is_float<T> && sizeof(T) == 2) {
        const auto pairs = bit_cast<Pack<u32, 4>>(vector);
        u32 bits = 0;
#pragma unroll
        for (u32 j = 0; j < 4; ++j) {
          u32 halves;
#define KS_SET(test) asm("set." test " %0, %1, %2;" : "=r"(halves) : "r"(pairs.at[j]), "r"(bound * 0x10001u))
          if constexpr (is_same<T, bf16> && V::LARGEST) KS_SET("gtu.u32.bf16x2");
          else if constexpr (is_same<T, bf16>) KS_SET("lt.u32.bf16x2");
          else if constexpr (V::LARGEST) KS_SET("gtu.u32.f16x2");
          else KS_SET("lt.u32.f16x2");
#undef KS_SET
          bits |= halves & 0x20001u << 2 * j;
        }
        mask |= ((bits | bits >> 16) & 0xff) << 8 * i;
        continue;
      }
#endif
#pragma unroll
      for (u32 j = 0; j < VECTOR; ++j) {
        const auto x = Precedes<T, false>::number(vector.at[j]), limit = Precedes<T, false>::number(bound);
        if (V::LARGEST ? !(x <= limit) : x < limit) mask |= Mask(1) << (VECTOR * i + j);
      }
    }
    return mask;
  }
};

}  // namespace ks::selection
