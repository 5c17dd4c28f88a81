// Rows that are short, or have few results, and need no memory but registers.
#pragma once
#include "cuda/include/collective.cuh"
#include "selection/rows.cuh"

constexpr u32 SHORT_ROW = WARP;
constexpr u32 LEADERS_ROW = 512;  // Past this, leaders cost a warp more than a summary does.

// count + (a < b). The carry of ~a + b does it in half the instructions.
template <class Key> __device__ __forceinline__ u32 count_if_less(u32 count, Key a, Key b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Key) == 4) {
    asm("{.reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, 0;}" : "+r"(count) : "r"(~a), "r"(b));
    return count;
  }
#endif
  return count + (a < b);
}

// The K best keys so far, in order, and their positions.
template <class Key, int K> struct Leaders {
  Key keys[K];
  u32 places[K];

  // `held` are there already. A newcomer passes only worse keys, so the earlier of equals stays ahead.
  __device__ __forceinline__ void insert(Key key, u32 place, int held) {
#pragma unroll
    for (int j = K - 1; j >= 0; --j) {
      if (j > held || (j < held && key >= keys[j])) continue;
      const int ahead = max(j - 1, 0);
      const bool passes = j > 0 && key < keys[ahead];
      keys[j] = passes ? keys[ahead] : key;
      places[j] = passes ? places[ahead] : place;
    }
  }
};

// One lane finds the K best among every STRIDE-th of the row's scores [start, length). Past those it sees the
// worst possible score, which loses all ties and so takes the ranks that padding fills.
template <int K, int STRIDE, class V>
__device__ __forceinline__ Leaders<KeyOf<V>, K> find_leaders(const Row<V>& row, int start, int length) {
  using Score = typename V::Score;
  constexpr int BATCH = STRIDE == 1 ? 2 : 4;
  constexpr int FIRST_BATCH = STRIDE == 1 && K < 8 ? 12 : (K + BATCH - 1) / BATCH * BATCH;
  constexpr int LONGEST = STRIDE == 1 ? SHORT_ROW : LEADERS_ROW, UNROLL = K <= 8 ? 16 : 1;
  const Score* const scores = V::HEADS ? nullptr : opaque(row.address(start));
  Leaders<KeyOf<V>, K> leaders;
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
  for (int i = 0; i < FIRST_BATCH; ++i) leaders.insert(row.key(batch[i]), STRIDE * i, min(i, K));
#pragma unroll UNROLL
  for (int done = STRIDE * FIRST_BATCH; done < LONGEST; done += STRIDE * BATCH) {
    if (done >= length) break;
    load(done, BATCH);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) leaders.insert(row.key(batch[i]), done + STRIDE * i, K);
  }
#pragma unroll
  for (int j = 0; j < K; ++j) leaders.places[j] += start;
  return leaders;
}

// A warp does one row. Each result is the best of the lanes' first leaders, and its lane then moves up its next.
template <int K, class V> __device__ __forceinline__ void merge_leaders(const Row<V>& row) {
  auto leaders = find_leaders<K, WARP>(row, lane_index(), row.length);
  u32 mine = 0;
#pragma unroll
  for (int rank = 0; rank < K; ++rank) {
    const bool is_best = leaders.keys[0] == warp_reduce(leaders.keys[0], Min());
    const u32 place = warp_reduce(is_best ? leaders.places[0] : ~0u, Min());
    if (lane_index() == rank) mine = place;
    if (leaders.places[0] != place) continue;
#pragma unroll
    for (int j = 0; j < K - 1 - rank; ++j) {
      leaders.keys[j] = leaders.keys[j + 1];
      leaders.places[j] = leaders.places[j + 1];
    }
  }
  if constexpr (V::MASK) {
    if (lane_index() < row.k) row.mark(mine);
  } else {
    if (lane_index() < K) row.write(lane_index(), mine);
  }
}

// Writes the results of the lanes' rows, which are neighbours, by way of shared memory so as to fill whole lines.
template <int WARPS, int K, class V>
__device__ __forceinline__ void write_lanes(const Row<V>& row, const u32 (&places)[K]) {
  using Position = PositionOf<V>;
  if constexpr (V::HEADS) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (row.task < Position(row.job.tasks)) row.write(j, places[j]);
    }
  } else {
    __shared__ __align__(16) typename V::Score values[WARPS][WARP * K];
    __shared__ __align__(16) typename Row<V>::Index indices[WARPS][WARP * K];
    typename V::Score mine[K];
#pragma unroll
    for (int j = 0; j < K; ++j) mine[j] = row.value(places[j]);
#pragma unroll
    for (int j = 0; j < K; ++j) indices[warp_index()][K * lane_index() + j] = row.index(places[j]);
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

// How many of the first `count` lanes have a better key, or an equal one in an earlier lane. The other lanes hold
// the worst key, and so each gets its own number.
template <class Key> __device__ __forceinline__ u32 rank_among_lanes(Key key, u32 count) {
  u32 rank = 0;
#pragma unroll
  for (int first = 0; first < WARP; first += 4) {
    if (first >= count) break;
#pragma unroll
    for (int other = first; other < first + 4; ++other) {
      rank = count_if_less(rank, ~__shfl_sync(ALL_LANES, ~key, other), key);
    }
  }
  if (lane_index() >= count) rank = lane_index();
  // Ties make the ranks smaller. Finding them is slow, and seldom needed.
  if (warp_reduce(rank, Plus()) == WARP * (WARP - 1) / 2) return rank;
  const u32 ties = __popc(__match_any_sync(ALL_LANES, key) & lanes_below());
  return lane_index() < count ? rank + ties : rank;
}

// A warp does one row, a score to a lane. The lanes past its end take the ranks that padding fills.
template <class V> __device__ __forceinline__ void rank_by_warp(const Row<V>& row) {
  const u32 lane = lane_index();
  const u32 rank = rank_among_lanes(row.key(lane < row.length ? row.score(lane) : V::WORST_SCORE), row.length);
  if constexpr (V::MASK) {
    if (rank < row.k) row.mark(lane);
  } else {
    if (rank < PositionOf<V>(row.job.width)) row.write(rank, lane);
    row.pad(WARP + lane, WARP);
  }
}
