// Rows of at most 32 scores, which need no memory but registers.
#pragma once
#include "selection/rows.cuh"

constexpr u32 SHORT_ROW = WARP;

// Each lane does its own row of at most K results, or has `mine` false. It keeps the best so far in order; a
// newcomer passes only worse keys, so the earlier of equals stays ahead. The warp then writes its rows
// together, which fills whole lines.
template <int K, class V> __device__ __forceinline__ void select_by_lane(const Row<V>& row, bool mine) {
  using Key = KeyOf<V>;
  const u32 length = mine ? row.length : 0;
  Key best[K];
  u32 place[K];
  const auto read = [&](u32 i) { return i < length ? row[i] : WORST<V>; };
  const auto insert = [&](Key key, u32 i, int held) {
    bool passes = true;
#pragma unroll
    for (int j = K - 1; j >= 0; --j) {
      if (j > held) continue;
      if (j < held) passes = key < best[j];
      const bool passes_next = j > 0 && key < best[j > 0 ? j - 1 : 0];
      if (passes) {
        best[j] = passes_next ? best[j > 0 ? j - 1 : 0] : key;
        place[j] = passes_next ? place[j > 0 ? j - 1 : 0] : i;
      }
    }
  };

  constexpr int BATCH = 4, FIRST = 8;
  Key batch[FIRST];
#pragma unroll
  for (int i = 0; i < FIRST; ++i) batch[i] = read(i);
#pragma unroll
  for (int i = 0; i < FIRST; ++i) insert(batch[i], i, i < K ? i : K);
#pragma unroll 1
  for (u32 first = FIRST; first < length; first += BATCH) {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = read(first + i);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) insert(batch[i], first + i, K);
  }

  if constexpr (V::MASK) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (mine && j < row.k) row.mark(place[j]);
    }
  } else {
    Conditional<K <= 4, u32, u64> places = 0;
#pragma unroll
    for (int j = 0; j < K; ++j) places |= decltype(places)(place[j]) << (8 * j);
    const u32 k = row.job.k, reciprocal = ceil_div(1u << 16, k), done = __ballot_sync(ALL_LANES, mine);
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (j >= k) break;
      const u32 result = WARP * j + lane_index(), lane = result * reciprocal >> 16, rank = result - lane * k;
      const Row<V> other = {row.job, row.task - lane_index() + lane, __shfl_sync(ALL_LANES, row.begin, lane),
                            __shfl_sync(ALL_LANES, length, lane), 0};
      const u32 i = __shfl_sync(ALL_LANES, places, lane) >> (8 * rank) & 0xff;
      if (done >> lane & 1) other.write(rank, i);
    }
  }
}

// A warp does one row, a score to a lane. Its rank is the number of scores that beat it. The lanes past the
// row's end hold the worst key and lose all ties, so they take the ranks that padding fills.
template <class V> __device__ __forceinline__ void rank_by_warp(const Row<V>& row) {
  const u32 lane = lane_index();
  const KeyOf<V> key = lane < row.length ? row[lane] : WORST<V>;
  u32 rank = __popc(__match_any_sync(ALL_LANES, key) & lanes_below());
#pragma unroll
  for (int first = 0; first < WARP; first += 4) {
    if (first >= row.length) break;
#pragma unroll
    for (int other = first; other < first + 4; ++other) rank += __shfl_sync(ALL_LANES, key, other) < key;
  }
  if constexpr (V::MASK) {
    if (rank < row.k) row.mark(lane);
  } else {
    if (rank < row.job.k) row.write(rank, lane);
    row.pad(WARP + lane, WARP);
  }
}
