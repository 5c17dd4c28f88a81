// Rows of up to a few thousand scores, a warp to each.
#pragma once
#include "selection/by_lane.cuh"
#include "selection/shortlist.cuh"

// Longer rows than this are summarized in pieces. Each has room for its share of a summary and of a list of runs.
constexpr u32 PIECE = 4096, PIECE_KEYS = PIECE / 8, PIECE_RUNS = PIECE / 16 * 5 / 4;
constexpr u32 WARP_RESULTS = 128;  // The most that a warp sorts.

// A warp's shared memory.
template <class V> struct WarpSpace {
  static constexpr u32 KEYS = PIECE_KEYS + 4;
  Histogram<V, WARP> histogram;
  union alignas(16) {
    KeyOf<V> summary[KEYS];
    Candidate<V> candidates[WARP_RESULTS];
  };
  u16 runs[PIECE_RUNS];
};

template <class V> __device__ __forceinline__ bool warp_summarizes(const Row<V>& row) {
  return row.length > 256 && gains_from_summary(row) && row.k <= PIECE / 16 && run_count(row) <= WarpSpace<V>::KEYS;
}

template <class V> __device__ __forceinline__ bool suits_warp(const Row<V>& row) {
  if (V::MASK ? row.k == 0 : row.k > WARP_RESULTS) return V::MASK;
  return row.length <= PIECE || (row.length <= PositionOf<V>(row.job.length) && warp_summarizes(row));
}

// K is 0, or the rows' width, or for a mask any number of leaders.
template <int K, class V> __device__ __forceinline__ void select_by_warp(const Row<V>& row, WarpSpace<V>& space) {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  if (V::MASK && row.k == 0) return;
  if constexpr (K > 0) {
    if (row.length <= LEADERS_ROW && (!V::MASK || row.k <= K)) return merge_leaders<K>(row);
  }
  if ((K == 0 || V::MASK) && row.length <= SHORT_ROW) return rank_by_warp(row);

  LocalTeam<V, WARP> team = {space.histogram};
  Shortlist<V, u16> list(row);
  Range<Key> range = {};
  const bool summarized = warp_summarizes(row);
  if (summarized) {
    summarize(row, 0, list.end, space.summary);
    range = list.keep_best_runs(team, space.summary, space.runs);
  }
  const Selection selection(team, list, row.k);
  if (!summarized) range = selection.find_range();

  const auto cut = selection.find_cut(range, V::MASK ? row.k : ceil_div<Position>(row.k, WARP) * WARP);
  if constexpr (V::MASK) {
    selection.collect(cut, [&](Position, Key, Position i) { row.mark(list.position(i)); });
  } else {
    selection.collect(cut, [&](Position slot, Key key, Position i) { space.candidates[slot] = Candidate<V>{i, key}; });
    if (cut.count <= WARP) {
      const bool exists = lane_index() < cut.count;
      const Candidate<V> mine = exists ? space.candidates[lane_index()] : Candidate<V>{0, WORST<V>};
      const u32 rank = rank_among_lanes(mine.key, cut.count);
      if (rank < row.k) row.write(rank, list.position(mine.position));
    } else {
#pragma unroll 1
      for (u32 slot = lane_index(); slot < cut.count; slot += WARP) {
        const Candidate<V> mine = space.candidates[slot];
        u32 rank = 0;
#pragma unroll 4
        for (u32 other = 0; other < cut.count; ++other) rank += space.candidates[other].beats(mine);
        if (rank < row.k) row.write(rank, list.position(mine.position));
      }
    }
    row.pad(row.k + lane_index(), WARP);
    team.sync();
  }
}
