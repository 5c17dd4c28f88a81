// `filter_logits` and `filter_probs` with no filter on. The whole grid takes each row, a block to each tile of it.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/half.cuh"
#include "cuda/include/sync.cuh"
#include "sampling/cuda/parameters.cuh"
#include "sampling/tuning.py.cuh"

namespace ks::sampling {

struct TileArguments {
  KS_FIELDS(sampling, TileArguments)
};

// A block's part of a row. Its ends are aligned in the output, so that warps write whole lines.
template <class T> struct Tile {
  const SampleArguments& call;
  u32 tiles, number = blockIdx.x / tiles;
  int length = ceil_div<u32>(call.vocab + WARP - 1, tiles * WARP) * WARP;
  int begin = blockIdx.x % tiles * length - number * u32(call.vocab) % WARP, end = min(begin + length, int(call.vocab));

  // Calls `visit(value, index)` for each token.
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) const {
    const T* row = call.row<T>(number);
#pragma unroll 1
    for (int first = begin + threadIdx.x; first < end; first += TILE_LOADS * TILE_THREADS) {
      f32 values[TILE_LOADS];
#pragma unroll
      for (int i = 0; i < TILE_LOADS; ++i) values[i] = to_f32(row[min(u32(first + i * TILE_THREADS), u32(end - 1))]);
#pragma unroll
      for (int i = 0; i < TILE_LOADS; ++i) {
        if (const int at = first + i * TILE_THREADS; u32(at) < u32(end)) visit(values[i], at);
      }
    }
  }

  template <class Scale> __device__ __forceinline__ void write(f32 value, int at, const Scale& scale, Kept kept) const {
    const bool is_kept = Prefix(kept.threshold).holds(value, at);
    (call.floats + number * call.vocab)[at] = is_kept ? scale.filtered(value, kept.mass) : Scale::dropped();
  }

  // Leaves the reduction of the threads' words as the tile's own. The identity of `op` must be zero.
  template <class Op> __device__ __forceinline__ void publish(u64* words, u64 own, Op op) const {
    own = reduce(own, op);
    if (threadIdx.x == 0) words[blockIdx.x] = own;
  }

  // Returns the reduction of the words that an earlier kernel has published for the row's tiles.
  template <class Op> __device__ __forceinline__ u64 gather(const u64* words, Op op) const {
    u64 own = 0;
    for (u32 i = threadIdx.x; i < tiles; i += TILE_THREADS) own = op(own, words[number * tiles + i]);
    return reduce(own, op);
  }

  template <class Op> __device__ __forceinline__ static u64 reduce(u64 own, Op op) {
    __shared__ u64 partial[WARP];
    __syncthreads();
    return block_reduce(own, u64(0), op, partial);
  }
};

// Logits are nearly always only divided by the temperature. So the first launch does that, and notes each tile's best
// token. The second mends the rare rows that keep less: those that are greedy, or that have an infinite logit.
template <class T, int LAUNCH>
__global__ void __launch_bounds__(TILE_THREADS) divide_tiles(const __grid_constant__ TileArguments arguments) {
  const Tile<T> tile = {arguments.sample, u32(arguments.tiles)};
  pdl_wait();
  pdl_launch_dependents();
  u64 parameters[PARAMETERS] = {0, 0, 0, __float_as_uint(1.0f)};
  read_parameters<1 << TEMPERATURE>(tile.call, Request(tile.number), parameters);
  const Filters filters(parameters, tile.call.vocab);
  Kept kept = {threshold_at(LogitScale::LOWEST)};
  if constexpr (LAUNCH == 1) {
    const SortKey best = tile.gather(arguments.bests, Max());
    if (best < kept.threshold || !(filters.top_k || value_of(best) == infinity())) return;
    kept.threshold = filters.top_k ? best : threshold_at(infinity());
  }
  const LogitScale scale(0.0f, filters.temperature);
  f32 top = -infinity();
  int top_at = 0;
  tile.for_each([&](f32 value, int at) {
    tile.write(value, at, scale, kept);
    if (value > top) top = value, top_at = at;
  });
  if constexpr (LAUNCH == 0) tile.publish(arguments.bests, key_of(top, top_at), Max());
}

// Probabilities take three launches: for the row's largest, for its mass, and to divide by that.
template <class T, int LAUNCH>
__global__ void __launch_bounds__(TILE_THREADS) normalize_tiles(const __grid_constant__ TileArguments arguments) {
  const Tile<T> tile = {arguments.sample, u32(arguments.tiles)};
  pdl_wait();
  pdl_launch_dependents();
  if constexpr (LAUNCH == 0) {
    f32 top = 0;
    tile.for_each([&](f32 value, int) { top = fmaxf(top, value); });
    tile.publish(arguments.bests, key_of(top, 0), Max());
  } else {
    const ProbabilityScale scale(value_of(tile.gather(arguments.bests, Max())), 1.0f);
    Kept kept = {scale.all()};
    if constexpr (LAUNCH == 1) {
      const Prefix prefix(kept.threshold);
      tile.for_each([&](f32 value, int at) { kept.mass += weight_of(scale, prefix.mask(value, at)); });
      tile.publish(arguments.masses, kept.mass, Plus());
    } else {
      kept.mass = tile.gather(arguments.masses, Plus());
      tile.for_each([&](f32 value, int at) { tile.write(value, at, scale, kept); });
    }
  }
}

}  // namespace ks::sampling
