// Weighted draws with replacement from CSR rows, by inverting the CDF. Weights become whole numbers, whose sums are the
// same in any order. Weighted draws without replacement are a top-k; see `race_key`.
#pragma once
#include "cuda/include/groups.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

template <class V> __device__ __forceinline__ f64 weight_at(const Row<V>& row, u64 i) {
  f64 given;
  if constexpr (sizeof(typename V::Type) == 8) given = bit_cast<f64>(row.score(i));
  else given = to_f32(bit_cast<typename V::Type>(row.score(i)));
  return given > 0 ? given : 0.0;
}

// Returns the greatest `number(i)` for `i` below `length`. None may be negative, so that their bits sort as they do.
template <int THREADS, class Number> __device__ __forceinline__ f64 greatest_of(u64 length, Number number) {
  const LocalGroup<THREADS> group;
  u64 most = 0;
#pragma unroll 16
  for (u64 i = group.thread_rank(); i < length; i += THREADS) most = max(most, bit_cast<u64>(number(i)));
  return bit_cast<f64>(group.reduce(TwoValues<u64>{warp_reduce(most, Max()), 0}, Max(), ALL_WARPS).first);
}

// Gives the whole number for each weight from `first` on, in a row whose greatest is `largest`.
template <class V> struct Masses {
  const Row<V>& row;
  f64 largest;
  u64 first = 0;
  f64 scale = f64(1ull << (62 - bit_length(u64(row.length))));
  f64 lift = largest < 0x1p-500 ? 0x1p600 : 1.0, factor = scale / (largest * lift);

  __device__ __forceinline__ u64 operator()(u64 i) const {
    const f64 given = weight_at(row, first + i);
    return given == 0 ? 0 : u64(given == largest ? scale : given * lift * factor);
  }
};

// Splits `length` masses into chunks, and keeps their running sums. A search then walks through one chunk.
template <int THREADS, class Mass> struct Cdf {
  Mass mass;
  u64 length;
  u64* sums;
  u32 each = min(ceil_div<u64>(length + 1, THREADS), u64(CDF_CHUNKS)), chunks = each * THREADS;
  u64 chunk = ceil_div<u64>(length, chunks);

  // A group of THREADS calls, and ends with a barrier.
  __device__ __forceinline__ void build() const {
    const LocalGroup<THREADS> group;
    const auto sum_of = [&](u32 number, u32 first, u32 step) {
      u64 sum = 0;
#pragma unroll 8
      for (u64 i = number * chunk + first; i < min((number + 1) * chunk, length); i += step) sum += mass(i);
      return sum;
    };
    const bool by_warps = THREADS > WARP && chunk >= WARP;
    for (u32 number = group.warp_rank(); by_warps && number < chunks; number += group.warps()) {
      const u64 whole = warp_sum_u64(sum_of(number, lane_index(), WARP));
      if (lane_index() == 0) sums[number] = whole;
    }
    group.sync();
    u64 sum = 0;
#pragma unroll 1
    for (u32 number = group.thread_rank() * each; number < (group.thread_rank() + 1) * each; ++number) {
      sums[number] = sum += by_warps ? sums[number] : sum_of(number, 0, 1);
    }
    const u64 through = warp_inclusive_sum(sum), of_warp = __shfl_sync(ALL_LANES, through, WARP - 1);
    const u64 before = through - sum + group.reduce(TwoValues<u64>{of_warp, 0}, Plus(), EARLIER_WARPS).first;
    for (u32 i = 0; i < each; ++i) sums[group.thread_rank() * each + i] += before;
    group.sync();
  }

  __device__ u64 total() const { return sums[chunks - 1]; }

  // Returns the mass that covers a point below the total, and leaves the point's offset within it.
  __device__ __forceinline__ u64 find(u64& point) const {
    u32 low = 0;
    for (u32 count = chunks; count; count /= 2) {
      if (sums[low + count / 2] <= point) low += count - count / 2;
    }
    point -= low ? sums[low - 1] : 0;
    u64 pick = low * chunk;
    const u64 last = min(pick + chunk, length) - 1;
    for (; pick < last && point >= mass(pick); ++pick) point -= mass(pick);
    return pick;
  }
};

// A group of THREADS makes its share of a row's draws, of which the grid's y axis has one for each block.
template <int THREADS, class V, class Find>
__device__ __forceinline__ void draw_share(const Row<V>& row, u64 total, Find find) {
  for (u64 draw = blockIdx.y * THREADS + threadIdx.x % THREADS; draw < row.job.width; draw += gridDim.y * THREADS) {
    u64 point = random_below(row.stream, draw, total);
    row.write(draw, total ? find(point) : row.length);
  }
}

template <int THREADS, class V> __device__ __forceinline__ void draw_by_cdf(const Row<V>& row, u64* sums) {
  const f64 largest = greatest_of<THREADS>(row.length, [&](u64 i) { return weight_at(row, i); });
  const Cdf<THREADS, Masses<V>> cdf = {{row, largest}, row.length, sums};
  cdf.build();
  draw_share<THREADS>(row, cdf.total(), [&](u64 point) { return cdf.find(point); });
  LocalGroup<THREADS>().sync();
}

// Each warp takes a row. After a barrier, the block takes those that are too long for a warp.
template <class V> __global__ void __launch_bounds__(CDF_THREADS) weighted_rows(const __grid_constant__ Job job) {
  constexpr int WARPS = CDF_THREADS / WARP;
  __shared__ u64 sums[CDF_THREADS * CDF_CHUNKS];
  const PositionOf<V> first = PositionOf<V>(blockIdx.x) * WARPS;
  const Row<V> row = Row<V>::load(job, first + uniform_warp());
  const bool fits = row.length <= CDF_WARP_ROW;
  if (fits && row.task < PositionOf<V>(job.tasks)) draw_by_cdf<WARP>(row, sums + warp_index() * WARP * CDF_CHUNKS);
  if (!__syncthreads_or(!fits)) return;
#pragma unroll 1
  for (int i = 0; i < WARPS; ++i) {
    const Row<V> other = Row<V>::load(job, first + i);
    if (other.length > CDF_WARP_ROW) draw_by_cdf<CDF_THREADS>(other, sums);
  }
}

// Long rows are split into parts, each with a CDF of its own in the workspace. In three kernels, a block finds the
// greatest weight of a part, a block builds a part's CDF, and the draws search first the parts' totals and then a part.
template <class V> struct PartsArguments {
  KS_FIELDS(selection, PartsArguments)
  using Part = Cdf<CDF_THREADS, Masses<V>>;

  __device__ __forceinline__ f64 largest_in(const Row<V>& row) const {
    return greatest_of<CDF_THREADS>(parts, [&](u64 part) { return maxima[row.task * parts + part]; });
  }

  __device__ __forceinline__ Part part_of(Masses<V> masses, u64 part) const {
    const u64 length = masses.row.length, each = ceil_div<u64>(length, parts);
    masses.first = min(part * each, length);
    u64* const own = sums + (masses.row.task * parts + part) * CDF_THREADS * CDF_CHUNKS;
    return {masses, min(each, length - masses.first), own};
  }
};

template <class V>
__global__ void __launch_bounds__(CDF_THREADS) weigh_parts(const __grid_constant__ PartsArguments<V> call) {
  pdl_launch_dependents();
  const Row<V> row = Row<V>::load(call.job, blockIdx.x / u32(call.parts));
  const auto part = call.part_of({row, 1.0}, blockIdx.x % u32(call.parts));
  const f64 largest = greatest_of<CDF_THREADS>(part.length, [&](u64 i) { return weight_at(row, part.mass.first + i); });
  if (threadIdx.x == 0) call.maxima[blockIdx.x] = largest;
}

template <class V>
__global__ void __launch_bounds__(CDF_THREADS) sum_parts(const __grid_constant__ PartsArguments<V> call) {
  __shared__ u64 sums[CDF_THREADS * CDF_CHUNKS];
  pdl_wait();
  pdl_launch_dependents();
  const Row<V> row = Row<V>::load(call.job, blockIdx.x / u32(call.parts));
  auto part = call.part_of({row, call.largest_in(row)}, blockIdx.x % u32(call.parts));
  u64* const target = part.sums;
  part.sums = sums;
  part.build();
  for (u32 i = threadIdx.x; i < part.chunks; i += CDF_THREADS) target[i] = sums[i];
  if (threadIdx.x == 0) call.totals[blockIdx.x] = part.total();
}

template <class V>
__global__ void __launch_bounds__(CDF_THREADS) draw_from_parts(const __grid_constant__ PartsArguments<V> call) {
  __shared__ u64 sums[CDF_THREADS * CDF_CHUNKS];
  pdl_wait();
  const Row<V> row = Row<V>::load(call.job, blockIdx.x);
  const Masses<V> masses = {row, call.largest_in(row)};
  const auto total_of = [&](u64 part) { return call.totals[row.task * call.parts + part]; };
  const Cdf<CDF_THREADS, decltype(total_of)> whole = {total_of, u64(call.parts), sums};
  whole.build();
  draw_share<CDF_THREADS>(row, whole.total(), [&](u64 point) {
    const auto part = call.part_of(masses, whole.find(point));
    return part.mass.first + part.find(point);
  });
}

}  // namespace ks::selection
