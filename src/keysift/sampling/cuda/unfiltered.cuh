// `filter_logits` with no filter on, which nearly always only divides by the temperature. So the whole grid does that
// at once, a block to each tile of a row, and notes each tile's best token. A second launch mends the rare rows that
// keep less: those that are greedy, or that have an infinite logit.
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

template <class T, bool MENDS>
__global__ void __launch_bounds__(TILE_THREADS) divide_tiles(const __grid_constant__ TileArguments arguments) {
  __shared__ SortKey partial[WARP];
  const SampleArguments& call = arguments.sample;
  const u32 tiles = arguments.tiles, number = blockIdx.x / tiles, length = ceil_div<u32>(call.vocab, tiles);
  const int begin = blockIdx.x % tiles * length, end = min(begin + int(length), int(call.vocab));
  pdl_wait();
  pdl_launch_dependents();
  u64 parameters[PARAMETERS] = {0, 0, 0, __float_as_uint(1.0f)};
  read_parameters<1 << TEMPERATURE>(call, Request(number), parameters);
  const Filters filters(parameters, call.vocab);
  SortKey threshold = threshold_at(LogitScale::LOWEST);
  if constexpr (MENDS) {
    SortKey own = threadIdx.x < tiles ? arguments.bests[number * tiles + threadIdx.x] : 0;
    SortKey best = block_reduce(own, SortKey(0), Max(), partial);
    if (best < threshold || !(filters.top_k || value_of(best) == infinity())) return;
    threshold = filters.top_k ? best : threshold_at(infinity());
  }

  const Prefix prefix(threshold);
  const LogitScale scale(0.0f, filters.temperature);
  const T* row = call.row<T>(number);
  f32 *out = call.floats + number * call.vocab, top = -infinity();
  int top_at = 0;
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += TILE_LOADS * TILE_THREADS) {
    f32 values[TILE_LOADS];
#pragma unroll
    for (int i = 0; i < TILE_LOADS; ++i) values[i] = to_f32(row[min(first + i * TILE_THREADS, end - 1)]);
#pragma unroll
    for (int i = 0; i < TILE_LOADS; ++i) {
      const int at = first + i * TILE_THREADS;
      if (at >= end) continue;
      out[at] = prefix.holds(values[i], at) ? scale.filtered(values[i], 0) : LogitScale::dropped();
      if (values[i] > top) top = values[i], top_at = at;
    }
  }
  if constexpr (!MENDS) {
    SortKey best = block_reduce(key_of(top, top_at), SortKey(0), Max(), partial);
    if (threadIdx.x == 0) arguments.bests[blockIdx.x] = best;
  }
}

}  // namespace ks::sampling
