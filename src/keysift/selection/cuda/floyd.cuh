// Uniform draws from CSR rows, by Floyd's algorithm.
//
// Step i of the algorithm draws t from 0 to j = length - k + i, and takes j in its place if t is taken already.
#pragma once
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
    if constexpr (REPLACE) return row.write(i, random_below(row.stream, i, row.length));
    if (i == 0) call.sorted_lengths[row.task] = row.length > row.k ? row.k : 0;
    if (row.length > row.k) call.draws[first + i] = random_below(row.stream, i, row.length - row.k + i + 1);
  });
}

template <class V> __global__ void mark_repeats(const __grid_constant__ FloydArguments<V> call) {
  call.for_my_step([&](const Row<V>& row, u64 first, u64 i) {
    if (row.length == row.k) return;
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

}  // namespace ks::selection
