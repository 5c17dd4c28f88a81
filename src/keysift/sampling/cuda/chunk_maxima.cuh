// Chunk maxima: a cluster reads its row once in full, and after that only the chunks whose maxima are large enough.
#pragma once
#include "cuda/include/cluster_group.cuh"
#include "sampling/cuda/row.cuh"
#include "sampling/cuda/weights.cuh"
#include "sampling/tuning.py.cuh"

namespace ks::sampling {

using Cluster = ClusterGroup<THREADS>;
constexpr int WARPS = Cluster::WARPS;
static_assert(DsmemExchange::WORDS % (MAX_CLUSTER * WARPS) == 0);

// Returns the number of the draw that this block's cluster makes.
__device__ __forceinline__ i64 draw_number() {
  return i64(blockIdx.y) * gridDim.x + (blockIdx.x >> (31 - __clz(cluster_size())));
}

constexpr int GROUPS = 4;
using GroupMaxima = Pack<f32, GROUPS>;

// Each thread owns up to 64 chunks of `depth` vectors, and keeps the upper 16 bits of each chunk's largest value.
// Consecutive tiles of 32 chunks go to different blocks: likely tokens lie close together, and all blocks should get
// a like share of them. A thread touches only its own entries, so they need no barrier.
template <class Row> struct ChunkMaxima {
  static constexpr int BATCH = CHUNKS_PER_BATCH;
  static_assert(BATCH * sizeof(bf16) == sizeof(uint4), "a batch's maxima fill one entry");
  static_assert(BATCH * MAX_BATCHES <= 64, "one word has a bit for each of a thread's chunks");

  const Row& row;
  uint4* entries;
  int depth = 1, origin, pitch, loose;
  f32 own_max;

  // `memory` has room for `batches` entries per thread.
  __device__ ChunkMaxima(const Row& row, const Cluster& cluster, uint4* memory, int batches)
      : row(row), entries(memory + threadIdx.x),
        loose(row.loose_index(cluster.warp_rank() == 1, cluster.warp_rank() == 1)) {
#pragma unroll 1
    while (batches * BATCH * THREADS * cluster.size * depth < row.vectors) depth *= 2;
    origin = (warp_index() * cluster.size + cluster.block_rank) * WARP * depth + lane_index();
    pitch = cluster.size * THREADS * depth;
  }

  // Reads the row and stores the maxima. Returns the largest values of disjoint groups of this thread's tokens.
  __device__ __forceinline__ GroupMaxima build() {
    GroupMaxima groups = {{-infinity(), -infinity(), -infinity(), -infinity()}};
    f32 loose_value = loose < row.length ? row.token(loose) : -infinity();
    uint4* entry = entries;
#pragma unroll 1
    for (int start = origin; start - lane_index() < row.vectors; start += BATCH * pitch, entry += THREADS) {
      f32 tops[BATCH];
#pragma unroll
      for (f32& top : tops) top = -infinity();
#pragma unroll 1
      for (int layer = 0; layer < depth; ++layer) {
#pragma unroll 1
        for (int done = 0; done < BATCH; done += Row::LOADS) raise(tops, start + layer * WARP + done * pitch);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) groups.at[i % GROUPS] = fmaxf(groups.at[i % GROUPS], tops[i]);
      auto pair = [&](int i) { return __byte_perm(__float_as_uint(tops[i]), __float_as_uint(tops[i + 4]), 0x7632); };
      *entry = {pair(0), pair(1), pair(2), pair(3)};
    }
    groups.at[GROUPS - 1] = fmaxf(groups.at[GROUPS - 1], loose_value);
    own_max = fmaxf(fmaxf(groups.at[0], groups.at[1]), fmaxf(groups.at[2], groups.at[3]));
    return groups;
  }

  // Calls `use(values, first_index)` for this thread's tokens, a pack at a time, but may skip those below `least`.
  template <class Use> __device__ __forceinline__ void visit(f32 least, Use use) const {
    constexpr int COUNT = Row::LOADS < 4 ? Row::LOADS : 4;
    u64 wanted = own_max >= least ? chunks_reaching(least) : 0;
#pragma unroll 1
    for (int first = origin; wanted && first < origin + depth * WARP; first += WARP) {
#pragma unroll 1
      for (u64 chunks = wanted; chunks;) {
        int numbers[COUNT];
        typename Row::Vector bits[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          numbers[i] = first + __popcll((chunks - 1) & ~chunks) * pitch;  // With none left, chunk 64 is past the end.
          bits[i] = row.vector(numbers[i]);
          chunks &= chunks - 1;
        }
        // This is a queue and not an unrolled loop, because a short call spends its time fetching instructions.
#pragma unroll 1
        while (numbers[0] < row.vectors) {
          use(row.decode(bits[0], numbers[0]).values(), row.first_index(numbers[0]));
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
  // Raises the first `Row::LOADS` maxima by a vector each, and then rotates them to the back.
  __device__ __forceinline__ void raise(f32 (&tops)[BATCH], int first) const {
    constexpr int LOADS = Row::LOADS;
    f32 raised[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) raised[i] = tops[i];
    if (LOADS == BATCH || first - lane_index() < row.vectors) {
      typename Row::Vector bits[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) bits[i] = row.vector(first + i * pitch);
      __syncwarp();  // Without this, the compiler starts half of the loads only once the others have arrived.
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        int number = first + i * pitch;
        f32 top = fmaxf(raised[i], row.decode(bits[i], min(number, row.vectors - 1)).largest());
        raised[i] = number < row.vectors ? top : raised[i];
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) tops[i] = i + LOADS < BATCH ? tops[i + LOADS] : raised[i + LOADS - BATCH];
  }

  // Dropping low bits never reverses the order of two floats, so no chunk is missed.
  __device__ u64 chunks_reaching(f32 least) const {
    u32 coarse = __byte_perm(__float_as_uint(least), 0, 0x3232);
    u64 chunks = 0;
#pragma unroll 1
    for (int batch = 0; origin + batch * BATCH * pitch < row.vectors; ++batch) {
      uint4 entry = entries[batch * THREADS];
      u32 reached = (at_least(entry.x, coarse) & 0x100001) | (at_least(entry.y, coarse) & 0x200002) |
                    (at_least(entry.z, coarse) & 0x400004) | (at_least(entry.w, coarse) & 0x800008);
      chunks |= u64((reached | reached >> 16) & 0xff) << batch * BATCH;
    }
    return chunks;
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

}  // namespace ks::sampling
