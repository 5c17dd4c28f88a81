// Draws from CSR rows: uniform ones by Floyd's algorithm, and weighted ones with replacement by inverting the CDF.
// Weighted draws without replacement are a top-k; see `race_key`.
//
// Step i of Floyd's algorithm draws t from 0 to j = length - k + i, and takes j in its place if t is taken already.
#pragma once
#include "cuda/include/groups.cuh"
#include "cuda/include/sorting_network.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

// A thread takes a row, and makes its K draws in registers. A warp writes them out together, to fill whole lines.
template <class V, int K, bool REPLACE>
__global__ void __launch_bounds__(FLOYD_THREADS) uniform_rows(const __grid_constant__ Job job) {
  using Index = typename V::Index;
  constexpr int STRIDE = K | 1;
  __shared__ Index staged[FLOYD_THREADS * STRIDE];
  Index* const mine = staged + threadIdx.x * STRIDE;
  const Row<V> row = Row<V>::load(job, thread_in_grid());
  if (u64(row.length) >> 32 == 0) {
    const u32 length = row.length, spare = length - K;
    const bool takes_all = REPLACE ? length == 0 : length <= K;
    u32 picks[K];
#pragma unroll
    for (int i = 0; i < K; ++i) {
      picks[i] = random_below(row.stream, i, REPLACE ? length : spare + i + 1);
      bool is_taken = false;
#pragma unroll
      for (int earlier = 0; earlier < i; ++earlier) is_taken |= picks[earlier] == picks[i];
      if (!REPLACE && is_taken) picks[i] = spare + i;
    }
    if constexpr (!REPLACE) network_sort(picks);
#pragma unroll
    for (int i = 0; i < K; ++i) mine[i] = row.index(takes_all ? i : picks[i]);
  } else {
#pragma unroll 1
    for (int i = 0; i < K; ++i) {
      Index pick = row.begin + random_below(row.stream, i, REPLACE ? row.length : row.length - K + i + 1);
      int at = i;
#pragma unroll 1
      for (int earlier = 0; !REPLACE && earlier < i; ++earlier) {
        if (mine[earlier] == pick) pick = row.begin + row.length - K + i;
      }
#pragma unroll 1
      for (; !REPLACE && at && mine[at - 1] > pick; --at) mine[at] = mine[at - 1];
      mine[at] = pick;
    }
  }
  __syncwarp();
  const i64 first = thread_in_grid() - lane_index();
  const int count = max(min(job.tasks - first, i64(WARP)), i64(0)) * K;
  Index* const results = static_cast<Index*>(job.indices) + first * K;
#pragma unroll
  for (int step = 0; step < K; ++step) {
    const u32 i = step * WARP + lane_index();
    if (i < count) results[i] = staged[warp_index() * WARP * STRIDE + i + (STRIDE > K ? i / K : 0)];
  }
}

// For a larger k, a thread takes one step of one row. A sort of the row's draws shows which repeat an earlier one.
template <class V> struct FloydArguments {
  using Word = Bits<typename V::Index>;
  KS_FIELDS(selection, FloydArguments)

  template <class Work> __device__ __forceinline__ void for_my_step(Work work) const {
    const u64 entry = thread_in_grid(), task = entry / job.width, i = entry - task * job.width;
    if (task < job.tasks) work(Row<V>::load(job, task), entry - i, i);
  }
};

template <class V, bool REPLACE> __global__ void draw_steps(const __grid_constant__ FloydArguments<V> call) {
  call.for_my_step([&](const Row<V>& row, u64 first, u64 i) {
    if constexpr (REPLACE) row.write(i, random_below(row.stream, i, row.length));
    else call.draws[first + i] = random_below(row.stream, i, row.length - row.k + i + 1);
  });
}

template <class V> __global__ void mark_repeats(const __grid_constant__ FloydArguments<V> call) {
  call.for_my_step([&](const Row<V>&, u64 first, u64 i) {
    call.repeats[first + call.steps[first + i]] = i && call.sorted[first + i] == call.sorted[first + i - 1];
  });
}

// A draw is taken already if it repeats one, or if it is the j of an earlier step whose own draw was taken.
template <class V> __global__ void resolve_steps(const __grid_constant__ FloydArguments<V> call) {
  call.for_my_step([&](const Row<V>& row, u64 first, u64 i) {
    const u64 spare = row.length - row.k;
    u64 step = i;
    while (spare && !call.repeats[first + step] && call.draws[first + step] - spare < step) {
      step = call.draws[first + step] - spare;
    }
    const u64 pick = !spare || call.repeats[first + step] ? spare + i : call.draws[first + i];
    static_cast<typename V::Index*>(call.job.indices)[first + i] = pick < row.length ? row.begin + pick : -1;
  });
}

// Weights become whole numbers, whose sums are the same in any order. The row is split into chunks, and a draw
// searches their running sums and then walks through one chunk. The grid's y axis shares out the draws.
template <int THREADS, class V> __device__ __forceinline__ void draw_by_cdf(const Row<V>& row, u64* sums) {
  using T = typename V::Type;
  const LocalGroup<THREADS> group;
  const u64 length = row.length;
  const auto weight = [&](u64 i) {
    f64 given;
    if constexpr (sizeof(T) == 8) given = bit_cast<f64>(row.score(i));
    else given = to_f32(bit_cast<T>(row.score(i)));
    return given > 0 ? given : 0.0;
  };
  u64 most = 0;
#pragma unroll 16
  for (u64 i = group.thread_rank(); i < length; i += THREADS) most = max(most, bit_cast<u64>(weight(i)));
  const f64 largest = bit_cast<f64>(group.reduce(TwoValues<u64>{warp_reduce(most, Max()), 0}, Max(), ALL_WARPS).first);
  const f64 scale = f64(1ull << (62 - bit_length(length)));
  const f64 lift = largest < 0x1p-500 ? 0x1p600 : 1.0, factor = scale / (largest * lift);
  const auto mass = [&](u64 i) {
    const f64 given = weight(i);
    return given == 0 ? 0 : u64(given == largest ? scale : given * lift * factor);
  };

  const u32 mine = min(ceil_div<u64>(length + 1, THREADS), u64(CDF_CHUNKS)), chunks = mine * THREADS;
  const u64 chunk = ceil_div<u64>(length, chunks);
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
  for (u32 number = group.thread_rank() * mine; number < (group.thread_rank() + 1) * mine; ++number) {
    sums[number] = sum += by_warps ? sums[number] : sum_of(number, 0, 1);
  }
  const u64 through = warp_inclusive_sum(sum), of_warp = __shfl_sync(ALL_LANES, through, WARP - 1);
  const u64 before = through - sum + group.reduce(TwoValues<u64>{of_warp, 0}, Plus(), EARLIER_WARPS).first;
  for (u32 i = 0; i < mine; ++i) sums[group.thread_rank() * mine + i] += before;
  group.sync();

  const u64 total = sums[chunks - 1];
  for (u64 draw = blockIdx.y * THREADS + group.thread_rank(); draw < row.job.width; draw += gridDim.y * THREADS) {
    u64 left = random_below(row.stream, draw, total), pick = length;
    if (total) {
      u32 low = 0;
      for (u32 count = chunks; count; count /= 2) {
        if (sums[low + count / 2] <= left) low += count - count / 2;
      }
      left -= low ? sums[low - 1] : 0;
      const u64 last = min((low + 1) * chunk, length) - 1;
      for (pick = low * chunk; pick < last && left >= mass(pick); ++pick) left -= mass(pick);
    }
    row.write(draw, pick);
  }
  group.sync();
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

}  // namespace ks::selection
