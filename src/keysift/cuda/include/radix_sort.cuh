// A stable LSD radix sort, which takes each key's position and payload along.
//
// A pass counts each tile's digits, scans the counts across the tiles, and scatters each key to the position that
// follows: after all lower digits, and after its own digit in earlier tiles, warps, rounds and lanes. No two keys get
// the same position, and a pass never writes the arrays that it sorts. Each thread of a tile has ROUNDS keys.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/ptx.cuh"
#include "cuda/radix_sort.py.cuh"

namespace ks {

constexpr int RADIX_SORT_DIGITS = 1 << RADIX_SORT_BITS;
static_assert(RADIX_SORT_DIGITS <= RADIX_SORT_THREADS, "a tile has a thread for each digit");

// A pass over small integer keys, which is its own view of a block's tile. Other kinds of pass have another `tile()`.
template <class Key, class Position> struct RadixSortPass {
  KS_FIELDS(cuda, RadixSortPass)

  __device__ __forceinline__ const RadixSortPass& tile() const { return *this; }
  __device__ __forceinline__ Position number() const { return blockIdx.x; }
  __device__ __forceinline__ Position key(Position i) const { return min(u64(i64(keys[i])), u64(limit)); }
  __device__ __forceinline__ u32 digit(Position key) const { return key >> u32(shift) & ((1u << u32(bits)) - 1); }
  __device__ __forceinline__ Position& count() const { return counts[u64(threadIdx.x) * gridDim.x + blockIdx.x]; }
  __device__ __forceinline__ Position total() const { return totals[threadIdx.x]; }
  __device__ __forceinline__ void put_key(Position at, Position key) const { new_keys[at] = key; }
  __device__ __forceinline__ void put_origin(Position at, Position i) const { new_origin[at] = i; }
};

template <class Pass, int ROUNDS>
__global__ void __launch_bounds__(RADIX_SORT_THREADS) radix_sort_count(const __grid_constant__ Pass call) {
  __shared__ u32 counts[RADIX_SORT_DIGITS];
  const auto& pass = call.tile();
  using Position = decltype(pass.number());
  if (threadIdx.x < RADIX_SORT_DIGITS) counts[threadIdx.x] = 0;
  __syncthreads();
  const Position first = pass.number() * RADIX_SORT_THREADS * ROUNDS + threadIdx.x, length = pass.length;
  if (first < length) {
    decltype(pass.key(0)) keys[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) keys[i] = pass.key(min(first + RADIX_SORT_THREADS * i, length - 1));
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      if (first + RADIX_SORT_THREADS * i < length) atomicAdd(&counts[pass.digit(keys[i])], 1u);
    }
  }
  __syncthreads();
  if (threadIdx.x >> pass.bits == 0) pass.count() = counts[threadIdx.x];
}

template <class Position> struct RadixScan { KS_FIELDS(cuda, RadixScan) };

// Each block scans the counts of one digit of one row.
template <class Position>
__global__ void __launch_bounds__(RADIX_SCAN_THREADS) radix_sort_scan(const RadixScan<Position> pass) {
  __shared__ Position scratch[WARP];
  const i64 tiles = pass.tiles;
  Position* const counts = pass.counts + blockIdx.x * tiles;
  Position total = 0;
  for (i64 base = 0; base < tiles; base += RADIX_SCAN_ITEMS * blockDim.x) {
    const i64 first = base + RADIX_SCAN_ITEMS * threadIdx.x;
    Position mine[RADIX_SCAN_ITEMS], sum = 0;
#pragma unroll
    for (int i = 0; i < RADIX_SCAN_ITEMS; ++i) sum += mine[i] = first + i < tiles ? counts[first + i] : 0;
    const Scanned<Position> scanned = block_scan(sum, scratch);
    sum = total + scanned.before;
#pragma unroll
    for (int i = 0; i < RADIX_SCAN_ITEMS; ++i) {
      if (first + i < tiles) counts[first + i] = sum;
      sum += mine[i];
    }
    total += scanned.total;
    __syncthreads();
  }
  if (threadIdx.x == 0) pass.totals[blockIdx.x] = total;
}

// Returns the lanes that have this lane's digit.
__device__ __forceinline__ u32 lanes_with_digit(u32 digit) {
  u32 alike = ALL_LANES;
#pragma unroll
  for (int bit = 0; 1 << bit < RADIX_SORT_DIGITS; ++bit) {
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

// The tile is put in order in shared memory, one array after another, so that each digit's keys leave together.
// The argument is no `__grid_constant__`, with which the compiler loads its pointers anew for each guarded store.
// No key is wider than both a position and a payload.
template <class Pass, int ROUNDS, class Payload>
__global__ void __launch_bounds__(RADIX_SORT_THREADS, 1) radix_sort_scatter(const Pass call) {
  const auto& pass = call.tile();
  using Position = decltype(pass.number());
  using Word = decltype(pass.key(0));
  constexpr int TILE = RADIX_SORT_THREADS * ROUNDS, WARPS = RADIX_SORT_THREADS / WARP;
  const Position* const origin = pass.origin;
  const Payload* const payloads = static_cast<const Payload*>(pass.payloads);
  using Widest = Conditional<(sizeof(Payload) > sizeof(Position)), Payload, Position>;
  Widest* const staged = dynamic_shared<Widest>();
  static_assert(ROUNDS * sizeof(Widest) == RADIX_SORT_THREAD_BYTES && TILE < 1 << 16);
  __shared__ u16 starts[WARPS][RADIX_SORT_DIGITS];
  __shared__ Position offsets[RADIX_SORT_DIGITS], total_scratch[WARP];
  __shared__ u32 count_scratch[WARP];

  // The last tile is filled up with its last key under the highest digit, which puts the copies at its end.
  const Position tile_start = pass.number() * TILE;
  if (tile_start >= Position(pass.length)) return;
  const u32 size = min(Position(pass.length) - tile_start, Position(TILE));
  const u32 first = warp_index() * WARP * ROUNDS + lane_index();
  const auto source = [&](int round) { return tile_start + min(first + WARP * round, size - 1); };
  Word keys[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) keys[i] = pass.key(source(i));
  const auto digit_of = [&](int i) { return first + WARP * i < size ? pass.digit(keys[i]) : (1u << pass.bits) - 1; };
  const auto prefetch_tile = [&](auto* array) {
    const u32 i = threadIdx.x * (128 / sizeof(*array));
    if (array && i < size) prefetch(array + tile_start + i);
  };
  prefetch_tile(origin);
  prefetch_tile(payloads);
  const bool is_digit = threadIdx.x >> pass.bits == 0;
  const Position total = is_digit ? pass.total() : 0, earlier = is_digit ? pass.count() : 0;

  u16* const ours = starts[warp_index()];
  for (int digit = lane_index(); digit < RADIX_SORT_DIGITS; digit += WARP) ours[digit] = 0;
  __syncwarp();
  u32 slots[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const u32 digit = digit_of(i);
    const u32 alike = lanes_with_digit(digit);
    slots[i] = ours[digit] + __popc(alike & lanes_below());
    __syncwarp();
    if (alike >> lane_index() == 1) ours[digit] = slots[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  u32 count = 0;
  if (is_digit) {
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) count += starts[warp][threadIdx.x];
  }
  u32 start = block_scan(count, count_scratch).before;
  const Position offset = block_scan(total, total_scratch).before + earlier - start;
  if (is_digit) {
    offsets[threadIdx.x] = offset;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const u32 of_warp = starts[warp][threadIdx.x];
      starts[warp][threadIdx.x] = start;
      start += of_warp;
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    slots[i] += ours[digit_of(i)];
    staged[slots[i]] = keys[i];
  }
  // Each array's loads are under way while the one before it is written.
  Widest next[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) next[i] = origin ? origin[source(i)] : source(i);
  __syncthreads();
  Position targets[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const u32 slot = threadIdx.x + RADIX_SORT_THREADS * i;
    const Word key = staged[slot];
    targets[i] = offsets[pass.digit(key)] + slot;
    if (slot < size) pass.put_key(targets[i], key);
  }

  const auto stage = [&] {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) staged[slots[i]] = next[i];
    __syncthreads();
  };
  const auto write = [&](auto put) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      if (const u32 slot = threadIdx.x + RADIX_SORT_THREADS * i; slot < size) put(targets[i], staged[slot]);
    }
  };
  const auto put_origin = [&](Position at, Position i) { pass.put_origin(at, i); };
  stage();
  if (!payloads) return write(put_origin);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) next[i] = payloads[source(i)];
  write(put_origin);
  stage();
  write([&](Position at, Payload payload) { static_cast<Payload*>(pass.new_payloads)[at] = payload; });
}

}  // namespace ks
