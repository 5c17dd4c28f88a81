// Turns unsorted group ids into rows, by a stable radix sort that takes each edge's position and score along.
//
// A pass counts each tile's digits, sums the counts across the tiles, and moves each edge to the place that
// follows: after all lower digits, and after its digit in earlier tiles, warps, rounds and lanes. No two edges
// share a place. Invalid ids become `groups`, and so end up past the last row.
#pragma once
#include "runtime/collective.cuh"
#include "runtime/sync.cuh"

constexpr int DIGITS = 256;  // Also the threads of a block, one for each digit.
constexpr int ROUNDS = 16, TILE = DIGITS * ROUNDS, TILE_WARPS = DIGITS / WARP;

template <class Id, class Position> struct Pass {
  const Id* ids;
  Position* counts;  // [DIGITS][tiles]: counts, and then the sums of those before them.
  Position* totals;  // [DIGITS]
  i64 edges, groups, shift, bits;

  __device__ __forceinline__ Position id(Position edge) const { return min(u64(i64(ids[edge])), u64(groups)); }
  __device__ __forceinline__ u32 digit(Position id) const { return id >> u32(shift) & ((1u << u32(bits)) - 1); }
  __device__ __forceinline__ Position& count() const { return counts[u64(threadIdx.x) * gridDim.x + blockIdx.x]; }
};

template <class Id, class Position> __global__ void __launch_bounds__(DIGITS) count_digits(const Pass<Id, Position> pass) {
  __shared__ u32 counts[DIGITS];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const Position first = Position(blockIdx.x) * TILE + threadIdx.x;
  Position ids[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) ids[i] = pass.id(min(first + DIGITS * i, Position(pass.edges - 1)));
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    if (first + DIGITS * i < Position(pass.edges)) atomicAdd(&counts[pass.digit(ids[i])], 1u);
  }
  __syncthreads();
  if (threadIdx.x >> pass.bits == 0) pass.count() = counts[threadIdx.x];
}

// A block to each digit.
template <class Position> __global__ void __launch_bounds__(1024) sum_counts(Position* counts, Position* totals, i64 tiles) {
  __shared__ Position scratch[WARP];
  counts += blockIdx.x * tiles;
  const i64 share = ceil_div<i64>(tiles, blockDim.x), begin = threadIdx.x * share, end = min(begin + share, tiles);
  Position sum = 0;
  for (i64 tile = begin; tile < end; ++tile) sum += counts[tile];
  Scanned<Position> scanned = block_scan(sum, scratch);
  for (i64 tile = begin; tile < end; ++tile) {
    const Position count = counts[tile];
    counts[tile] = scanned.before;
    scanned.before += count;
  }
  if (threadIdx.x == 0) totals[blockIdx.x] = scanned.total;
}

// The tile is put in order in shared memory, one array after another, so that each digit's edges leave together.
// Null `origin` stands for each edge's own position; null `scores` stay behind.
template <class Id, class Position, class Score>
__global__ void __launch_bounds__(DIGITS, 3) move_edges(const Pass<Id, Position> pass, const Position* origin, const Score* scores,
                                                     Position* new_ids, Position* new_origin, Score* new_scores) {
  using Widest = Conditional<(sizeof(Score) > sizeof(Position)), Score, Position>;
  __shared__ Widest staged[TILE];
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
  const bool is_digit = threadIdx.x >> pass.bits == 0;
  const Position total = is_digit ? pass.totals[threadIdx.x] : 0, earlier = is_digit ? pass.count() : 0;

  u16* const ours = starts[warp_index()];
  for (int digit = lane_index(); digit < DIGITS; digit += WARP) ours[digit] = 0;
  __syncwarp();
  u32 slots[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const u32 digit = pass.digit(ids[i]);
    u32 alike = ALL_LANES;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const bool set = digit & (1u << bit);
      const u32 lanes = __ballot_sync(ALL_LANES, set);
      alike &= set ? lanes : ~lanes;
    }
    slots[i] = ours[digit] + __popc(alike & lanes_below());
    __syncwarp();
    if (alike >> lane_index() == 1) ours[digit] = slots[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  u32 count = 0;
#pragma unroll
  for (int warp = 0; warp < TILE_WARPS; ++warp) count += starts[warp][threadIdx.x];
  u32 start = block_scan(count, count_scratch).before;
  offsets[threadIdx.x] = block_scan(total, total_scratch).before + earlier - start;
#pragma unroll
  for (int warp = 0; warp < TILE_WARPS; ++warp) {
    const u32 of_warp = starts[warp][threadIdx.x];
    starts[warp][threadIdx.x] = start;
    start += of_warp;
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
    const u32 slot = threadIdx.x + DIGITS * i;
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
      if (threadIdx.x + DIGITS * i < size) target[places[i]] = staged[threadIdx.x + DIGITS * i];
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

// row_ptr[group] is the number of sorted ids below `group`.
template <class Position> __global__ void find_rows(const Position* ids, Position* row_ptr, i64 edges, i64 groups) {
  const i64 group = thread_in_grid();
  if (group > groups) return;
  Position low = 0, high = edges;
  while (low < high) {
    const Position middle = (low + high) / 2;
    if (ids[middle] < Position(group)) low = middle + 1;
    else high = middle;
  }
  row_ptr[group] = low;
}
