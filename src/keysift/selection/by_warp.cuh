// Rows of up to a few thousand scores, a warp to each.
#pragma once
#include "selection/by_lane.cuh"
#include "selection/shortlist.cuh"

constexpr u32 PIECE = 4096;     // The most scores that a warp reads in one go.
constexpr u32 WARP_RESULTS = 128;  // The most that it sorts.

// A warp's shared memory. `keys` holds the row's summary, and then the shortlist.
template <class V, int STAGE> struct WarpSpace {
  static_assert(STAGE > PIECE / 8);
  union {
    Histogram<V, WARP> histogram;
    Candidate<V> candidates[WARP_RESULTS];
  };
  KeyOf<V> keys[STAGE];
  u16 runs[STAGE / 8];
};

// Rows longer than a piece would upset the balance, unless all are alike.
template <int STAGE, class V> __device__ __forceinline__ bool fits_warp(const Row<V>& row) {
  if (V::MASK ? row.k == 0 : row.k > WARP_RESULTS) return V::MASK;
  if (row.length <= STAGE) return true;
  if (row.length > PIECE && V::ROWS != EQUAL) return false;
  return gains_from_summary(row) && run_count(row) <= STAGE && row.k <= STAGE >> run_shift(row);
}

// K is as for `short_rows`.
template <int K, class V, int STAGE> __device__ __forceinline__ void select_by_warp(const Row<V>& row, WarpSpace<V, STAGE>& space) {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  if (V::MASK && row.k == 0) return;
  if constexpr (K > 0) {
    if (row.length <= LEADERS_ROW && (!V::MASK || row.k <= K)) return merge_leaders<K>(row);
  }
  if ((K == 0 || V::MASK) && row.length <= SHORT_ROW) return rank_by_warp(row);

  LocalTeam<V, WARP> team = {space.histogram};
  Shortlist<V, u16> list(row);
  const Key* const keys = space.keys;
  if (row.length > STAGE || (row.length > 256 && gains_from_summary(row))) {
    summarize(row, 0, row.length + lead_of(row), space.keys);
    list.keep_best_runs(team, keys, space.runs, min(row.k + row.k / 4, Position(STAGE >> run_shift(row))));
  }
  sweep<4>(team, list, list.count, [&](Key key, Position i, bool exists) {
    if (exists) space.keys[i] = key;
  });
  team.sync();
  if (!list.runs) list.range = find_range(team, keys, list.count, row.k);

  const Position room = V::MASK ? row.k : ceil_div<Position>(row.k, WARP) * WARP;
  const auto cut = find_cut(team, keys, list.count, row.k, room, list.range);
  if constexpr (V::MASK) {
    collect(team, keys, list.count, cut, [&](Position, Key, Position i) { row.mark(list.position(i)); });
  } else {
    collect(team, keys, list.count, cut, [&](Position slot, Key key, Position i) { space.candidates[slot] = {i, key}; });
#pragma unroll 1
    for (u32 slot = lane_index(); slot < cut.count; slot += WARP) {
      const Candidate<V> mine = space.candidates[slot];
      u32 rank = 0;
#pragma unroll 4
      for (u32 other = 0; other < cut.count; ++other) rank += space.candidates[other].beats(mine);
      if (rank < row.k) row.write(rank, list.position(mine.position));
    }
    row.pad(row.k + lane_index(), WARP);
    team.sync();
  }
}
