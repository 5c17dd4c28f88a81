// Top-k in registers, by insertion sort or enumeration sort, for rows that are short or have few results.
#pragma once
#include "cuda/include/sorting_network.cuh"
#include "cuda/include/warp_sort.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

static_assert(SHORT_ROW <= WARP, "`rank_by_warp` gives a lane to each score");

template <int K> constexpr int LONGEST_IN_REGISTERS = K == 1 ? REGISTER_ROW_FOR_ONE : REGISTER_ROW;

// One lane finds the K best among every STRIDE-th of the row's scores [start, length). Past those it sees the
// worst possible score, which loses all ties and so takes the ranks that padding fills.
template <int K, int STRIDE, class V>
__device__ __forceinline__ ThreadTopK<KeyOf<V>, K> thread_topk(const Row<V>& row, int start, int length) {
  using Score = typename V::Score;
  constexpr int BATCH = STRIDE == 1 ? 2 : K == 1 ? 8 : 4;
  constexpr int FIRST_BATCH = STRIDE == 1 && K < 8 ? 12 : (K + BATCH - 1) / BATCH * BATCH;
  constexpr int LONGEST = STRIDE == 1 ? SHORT_ROW : LONGEST_IN_REGISTERS<K>;
  constexpr int UNROLL = K > 8 || LONGEST > REGISTER_ROW ? 1 : 16;
  const Score* const scores = V::HEADS ? nullptr : opaque(row.address(start));
  ThreadTopK<KeyOf<V>, K> best;
  Score batch[FIRST_BATCH];
  const auto load = [&](int done, int count) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int step = done + STRIDE * i;
      batch[i] = step < length - start ? __ldg(V::HEADS ? row.address(start + step) : scores + step) : V::WORST_SCORE;
    }
  };

  load(0, FIRST_BATCH);
#pragma unroll
  for (int i = 0; i < FIRST_BATCH; ++i) best.insert(row.key(batch[i], start + STRIDE * i), STRIDE * i, min(i, K));
#pragma unroll UNROLL
  for (int done = STRIDE * FIRST_BATCH; done < LONGEST; done += STRIDE * BATCH) {
    if (done >= length) break;
    load(done, BATCH);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) best.insert(row.key(batch[i], start + done + STRIDE * i), done + STRIDE * i, K);
  }
#pragma unroll
  for (int j = 0; j < K; ++j) {
    best.positions[j] = start + (row.is_weightless(best.keys[j]) ? LONGEST : best.positions[j]);
  }
  return best;
}

// A warp does one row. Each result is the best of the lanes' first keys, and that lane then moves up its next.
template <int K, class V> __device__ __forceinline__ void warp_topk(const Row<V>& row) {
  if constexpr (K == 1) {
    constexpr u32 LINE = 128 / sizeof(typename V::Score);
#pragma unroll 1
    for (u32 i = lane_index() * LINE; i < row.length; i += WARP * LINE) row.prefetch(i);
  }
  auto best = thread_topk<K, WARP>(row, lane_index(), row.length);
  u32 mine = ~0u;
#pragma unroll
  for (int rank = 0; rank < K; ++rank) {
    const bool is_best = best.keys[0] == warp_reduce(best.keys[0], Min());
    const u32 position = warp_reduce(is_best ? best.positions[0] : ~0u, Min());
    if (lane_index() == rank) mine = position;
    if (best.positions[0] != position) continue;
#pragma unroll
    for (int j = 0; j < K - 1 - rank; ++j) {
      best.keys[j] = best.keys[j + 1];
      best.positions[j] = best.positions[j + 1];
    }
  }
  if constexpr (V::MASK) {
    if (lane_index() < row.k) row.mark(mine);
  } else {
    const u32 rank = V::SORTED ? lane_index() : rank_among_lanes(mine, K);
    if (lane_index() < K) row.write(rank, mine);
  }
}

// Writes the results of the lanes' rows, which are neighbours, by way of shared memory so as to fill whole lines.
template <int WARPS, int K, class V>
__device__ __forceinline__ void write_lanes(const Row<V>& row, const u32 (&positions)[K]) {
  using Position = PositionOf<V>;
  if constexpr (V::HEADS) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (row.task < Position(row.job.tasks)) row.write(j, positions[j]);
    }
  } else {
    __shared__ __align__(16) typename V::Score values[WARPS][WARP * K];
    __shared__ __align__(16) typename Row<V>::Index indices[WARPS][WARP * K];
    typename V::Score mine[K];
#pragma unroll
    for (int j = 0; j < K; ++j) mine[j] = row.value(positions[j]);
#pragma unroll
    for (int j = 0; j < K; ++j) indices[warp_index()][K * lane_index() + j] = row.index(positions[j]);
#pragma unroll
    for (int j = 0; j < K; ++j) values[warp_index()][K * lane_index() + j] = mine[j];
    __syncwarp();
    const Position first = (row.task - lane_index()) * K;
#pragma unroll
    for (int j = 0; j < K; ++j) {
      const u32 i = WARP * j + lane_index();
      if (first + i >= Position(row.job.tasks) * K) break;
      row.store(row.job, first + i, values[warp_index()][i], indices[warp_index()][i]);
    }
  }
}

// Each lane does its own row, if that is `wanted`. Otherwise it writes results that a later kernel overwrites.
template <int K, class V> __device__ __forceinline__ void select_by_lane(const Row<V>& row, bool wanted) {
  auto best = thread_topk<K, 1>(row, 0, wanted ? row.length : 0);
  if constexpr (V::MASK) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (wanted && j < row.k) row.mark(best.positions[j]);
    }
  } else {
    if constexpr (!V::SORTED) network_sort(best.positions);
    write_lanes<SHORT_KERNEL_THREADS / WARP>(row, best.positions);
  }
}

// A warp does one row, a score to a lane. The lanes past its end take the ranks that padding fills.
template <class V> __device__ __forceinline__ void rank_by_warp(const Row<V>& row) {
  const u32 lane = lane_index();
  const KeyOf<V> key = row.key(lane < row.length ? row.score(lane) : V::WORST_SCORE, lane);
  const u32 rank = rank_among_lanes(key, row.length);
  if constexpr (V::MASK) {
    if (rank < row.k) row.mark(lane);
  } else if constexpr (V::SORTED) {
    if (rank < PositionOf<V>(row.job.width)) row.write(rank, lane);
    row.pad(WARP + lane, WARP);
  } else {
    const u32 winners = __ballot_sync(ALL_LANES, rank < row.k && !row.is_weightless(key));
    if (winners >> lane & 1) row.write(__popc(winners & lanes_below()), lane);
    row.pad(__popc(winners) + lane, WARP);
  }
}

}  // namespace ks::selection
