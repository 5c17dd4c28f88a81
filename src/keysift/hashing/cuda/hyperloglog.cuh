// HyperLogLog estimates how many distinct keys of a batch the table lacks. geometry.py gives the error. A register
// holds the highest `rho`, the position of the first set bit, of the tags that chose it.
#pragma once
#include "cuda/include/collective.cuh"
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

struct Sketch {
  u32 registers[SKETCH_REGISTERS];
  u32 blocks_done;
};
static_assert(sizeof(Sketch) == SKETCH_BYTES);
static_assert(SKETCH_REGISTERS == 1 << 12, "the top 12 bits of a tag choose its register");

// Estimates the distinct keys for which `counts(position)` holds, from one in `sample` of them. The whole grid
// calls. Registers only rise, by atomics. The last block to finish gets the estimate, and the others get NONE.
template <class T, class Counts>
__device__ __forceinline__ i64 estimate_distinct(const typename T::Batch& batch, u64 seed, u64 sample, Sketch* sketch,
                                                 Counts counts) {
  constexpr int AHEAD = SKETCH_AHEAD, REGISTERS = SKETCH_REGISTERS;
  __shared__ u32 local[REGISTERS];
  __shared__ f64 partial[WARP];
  i64 n = batch.size;
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x) local[r] = 0;
  __syncthreads();
  for (i64 start = thread_in_grid(); start - lane_index() < n; start += AHEAD * threads_in_grid()) {
    u64 tags[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      tags[k] = T::tag_of(batch[min(start + k * threads_in_grid(), n - 1)], seed);
      if (T::COMPACT && sample > 1) tags[k] = mix(tags[k]);  // Such a tag has no bits to spare for sampling.
    }
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      i64 i = start + k * threads_in_grid();
      u32 r = tags[k] >> 52, rho = __clz(u32(tags[k] >> 20)) + 1;
      if (tags[k] >> 1 & (sample - 1) || i >= n || rho <= *static_cast<volatile u32*>(local + r)) continue;
      if (batch.has(i) && counts(i)) atomicMax(local + r, rho);
    }
    __syncwarp();
  }
  __syncthreads();
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x)
    if (local[r] && local[r] > __ldcg(sketch->registers + r)) atomicMax(sketch->registers + r, local[r]);
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&sketch->blocks_done, 1u) == gridDim.x - 1)) return NONE;
  __threadfence();

  f64 sum = 0, unused = 0;
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x) {
    u32 rho = __ldcg(sketch->registers + r);
    sum += 1.0 / f64(1ull << rho), unused += rho == 0;
  }
  sum = block_reduce(sum, 0.0, Plus(), partial);
  __syncthreads();
  unused = block_reduce(unused, 0.0, Plus(), partial);
  f64 estimate = SKETCH_ALPHA * REGISTERS * REGISTERS / sum;
  if (estimate < 2.5 * REGISTERS && unused > 0) estimate = REGISTERS * 0.693147 * log2f(f32(REGISTERS / unused));
  return min(n, i64(estimate * sample) + SKETCH_MARGIN);
}

template <class T, class Index> struct EstimateArguments { KS_FIELDS(hashing, EstimateArguments) };

// Writes `count + n` if that is within the table's capacity, and otherwise the complement of an estimate of the count
// after a write of the batch.
template <class T, class Index>
__global__ void __launch_bounds__(SKETCH_THREADS) estimate_size(const EstimateArguments<T, Index> arguments) {
  const auto table = arguments.table;
  const auto batch = arguments.batch;
  i64 count = table.header->count;
  if (count + batch.size <= table.slots.size / 2) {
    if (thread_in_grid() == 0) *arguments.entries = count + batch.size;
    return;
  }
  u64 seed = table.header->seed, sample = 1 << min(MAX_SAMPLE_BITS, 64 - __clzll(count / SAMPLED_ENTRIES));
  auto is_missing = [&](i64 i) { return table.find(batch[i], T::tag_of(batch[i], seed)).slot == NONE; };
  i64 missing = estimate_distinct<T>(batch, seed, sample, arguments.sketch, is_missing);
  if (missing != NONE && threadIdx.x == 0) *arguments.entries = ~(count + missing);
}

}  // namespace ks::hashing
