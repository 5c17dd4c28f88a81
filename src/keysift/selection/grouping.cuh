// Turns unsorted group ids into rows, by a stable radix sort that takes each edge's position and score along.
//
// A pass counts each tile's digits, sums the counts across the tiles, and moves each edge to the place that
// follows: after all lower digits, and after its digit in earlier tiles, warps, rounds and lanes. No two edges
// share a place. Invalid ids become `groups`, and so end up past the last row.
#pragma once
#include "cuda/include/collective.cuh"
#include "selection/hints.cuh"

constexpr int DIGITS = 256;
constexpr int TILE_THREADS = 512, TILE_WARPS = TILE_THREADS / WARP;  // Each thread has ROUNDS edges.

template <class Id, class Position> struct Pass {
  const Id* ids;
  Position* counts;  // [DIGITS][tiles]: counts, and then the sums of those before them.
  Position* totals;  // [DIGITS]
  i64 edges, groups, shift, bits;

  __device__ __forceinline__ Position id(Position edge) const { return min(u64(i64(ids[edge])), u64(groups)); }
  __device__ __forceinline__ u32 digit(Position id) const { return id >> u32(shift) & ((1u << u32(bits)) - 1); }
  __device__ __forceinline__ Position& count() const { return counts[u64(threadIdx.x) * gridDim.x + blockIdx.x]; }
};

template <class Id, class Position, int ROUNDS>
__global__ void __launch_bounds__(TILE_THREADS) count_digits(const Pass<Id, Position> pass) {
  __shared__ u32 counts[DIGITS];
  if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
  __syncthreads();
  const Position first = Position(blockIdx.x) * TILE_THREADS * ROUNDS + threadIdx.x;
  Position ids[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) ids[i] = pass.id(min(first + TILE_THREADS * i, Position(pass.edges - 1)));
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    if (first + TILE_THREADS * i < Position(pass.edges)) atomicAdd(&counts[pass.digit(ids[i])], 1u);
  }
  __syncthreads();
  if (threadIdx.x >> pass.bits == 0) pass.count() = counts[threadIdx.x];
}

// A block to each digit.
template <class Position>
__global__ void __launch_bounds__(1024) sum_counts(Position* counts, Position* totals, i64 tiles) {
  __shared__ Position scratch[WARP];
  counts += blockIdx.x * tiles;
  constexpr int SHARE = 8;
  Position total = 0;
  for (i64 base = 0; base < tiles; base += SHARE * blockDim.x) {
    const i64 first = base + SHARE * threadIdx.x;
    Position mine[SHARE], sum = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) sum += mine[i] = first + i < tiles ? counts[first + i] : 0;
    const Scanned<Position> scanned = block_scan(sum, scratch);
    sum = total + scanned.before;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (first + i < tiles) counts[first + i] = sum;
      sum += mine[i];
    }
    total += scanned.total;
    __syncthreads();
  }
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

// The lanes with this lane's digit.
__device__ __forceinline__ u32 lanes_alike(u32 digit) {
  u32 alike = ALL_LANES;
#pragma unroll
  for (int bit = 0; 1 << bit < DIGITS; ++bit) {
#ifdef __CUDA_ARCH__
    asm volatile("{.reg .pred set; .reg .u32 lanes; and.b32 lanes, %1, %2; setp.ne.u32 set, lanes, 0;"
                 "vote.sync.ballot.b32 lanes, set, -1; @!set not.b32 lanes, lanes; and.b32 %0, %0, lanes;}"
                 : "+r"(alike) : "r"(digit), "r"(1u << bit));
#else
    const u32 lanes = __ballot_sync(ALL_LANES, digit >> bit & 1);
    alike &= digit >> bit & 1 ? lanes : ~lanes;
#endif
  }
  return alike;
}

// The tile is put in order in shared memory, one array after another, so that each digit's edges leave together.
// Null `origin` stands for each edge's own position; null `scores` stay behind.
template <class Id, class Position, int ROUNDS, class Score>
__global__ void __launch_bounds__(TILE_THREADS, 1)
move_edges(const Pass<Id, Position> pass, const Position* origin, const Score* scores, Position* new_ids,
           Position* new_origin, Score* new_scores) {
  constexpr int TILE = TILE_THREADS * ROUNDS;
  using Widest = Conditional<(sizeof(Score) > sizeof(Position)), Score, Position>;
  Widest* const staged = dynamic_shared<Widest>();  // [TILE]
  __shared__ u16 starts[TILE_WARPS][DIGITS];
  __shared__ Position offsets[DIGITS], total_scratch[WARP];
  __shared__ u32 count_scratch[WARP];

  // The last tile is filled up with its last edge under the highest digit, which puts the copies at its end.
  const Position tile_start = Position(blockIdx.x) * TILE;
  const u32 size = min(Position(pass.edges) - tile_start, Position(TILE));
  const u32 first = warp_index() * WARP * ROUNDS + lane_index();
  const auto edge = [&](int round) { return tile_start + min(first + WARP * round, size - 1); };
  Position ids[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    ids[i] = pass.id(edge(i));
    if (first + WARP * i >= size) ids[i] = ~Position(0);
  }
  const auto prefetch_tile = [&](auto* array) {
    const u32 i = threadIdx.x * (128 / sizeof(*array));
    if (array && i < size) prefetch(array + tile_start + i);
  };
  prefetch_tile(origin);
  prefetch_tile(scores);
  const bool is_digit = threadIdx.x >> pass.bits == 0;
  const Position total = is_digit ? pass.totals[threadIdx.x] : 0, earlier = is_digit ? pass.count() : 0;

  u16* const ours = starts[warp_index()];
  for (int digit = lane_index(); digit < DIGITS; digit += WARP) ours[digit] = 0;
  __syncwarp();
  u32 slots[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const u32 digit = pass.digit(ids[i]);
    const u32 alike = lanes_alike(digit);
    slots[i] = ours[digit] + __popc(alike & lanes_below());
    __syncwarp();
    if (alike >> lane_index() == 1) ours[digit] = slots[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  u32 count = 0;
  if (is_digit) {
#pragma unroll
    for (int warp = 0; warp < TILE_WARPS; ++warp) count += starts[warp][threadIdx.x];
  }
  u32 start = block_scan(count, count_scratch).before;
  const Position offset = block_scan(total, total_scratch).before + earlier - start;
  if (is_digit) {
    offsets[threadIdx.x] = offset;
#pragma unroll
    for (int warp = 0; warp < TILE_WARPS; ++warp) {
      const u32 of_warp = starts[warp][threadIdx.x];
      starts[warp][threadIdx.x] = start;
      start += of_warp;
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    slots[i] += ours[pass.digit(ids[i])];
    staged[slots[i]] = ids[i];
  }
  // Each array's loads are under way while the one before it is written.
  Widest next[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) next[i] = origin ? origin[edge(i)] : edge(i);
  __syncthreads();
  Position places[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const u32 slot = threadIdx.x + TILE_THREADS * i;
    const Position id = staged[slot];
    places[i] = offsets[pass.digit(id)] + slot;
    if (slot < size) new_ids[places[i]] = id;
  }

  const auto stage = [&] {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) staged[slots[i]] = next[i];
    __syncthreads();
  };
  const auto write = [&](auto* target) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      if (threadIdx.x + TILE_THREADS * i < size) target[places[i]] = staged[threadIdx.x + TILE_THREADS * i];
    }
  };
  stage();
  if (!scores) return write(new_origin);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) next[i] = scores[edge(i)];
  write(new_origin);
  stage();
  write(new_scores);
}

constexpr int SEARCHES = 4;

// row_ptr[group] is the number of sorted ids below `group`. A thread's searches wait for memory together.
template <class Position> __global__ void find_rows(const Position* ids, Position* row_ptr, i64 edges, i64 groups) {
  const auto group = [&](int i) { return Position((i64(blockIdx.x) * SEARCHES + i) * blockDim.x + threadIdx.x); };
  Position low[SEARCHES] = {};
  for (Position left = edges; left; left /= 2) {
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) {
      if (ids[low[i] + left / 2] < group(i)) low[i] += left - left / 2;
    }
  }
#pragma unroll
  for (int i = 0; i < SEARCHES; ++i) {
    if (group(i) <= Position(groups)) row_ptr[group(i)] = low[i];
  }
}
