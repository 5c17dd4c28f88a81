// Rows of any length and any k, a block or the whole grid to each.
#pragma once
#include "selection/shortlist.cuh"
#include "cuda/include/block_sort.cuh"

template <class V, int THREADS> union BlockSpace {
  static constexpr int ITEMS = sizeof(Candidate<V>) == 8 ? 5 : 2;
  static constexpr u32 RESULTS = THREADS * ITEMS;  // The most that a block sorts.
  Histogram<V, THREADS> histogram;
  Candidate<V> candidates[RESULTS + 1];
};

// Where winners wait in global memory, in their row's order. Rows with more than a block sorts wait for the shared
// sort, each in its own `width` entries; `counts` starts as zeros. `passing` takes the others from a grid to a block.
template <class V> struct Spill {
  KeyOf<V>* keys;
  PositionOf<V>* positions;
  i64* counts;
  i64 width;
  Candidate<V>* passing;
};

// `summary` is null where the row has none; else `runs` has room for a quarter more than k.
template <class Team, class V, int THREADS>
__device__ __forceinline__ void select_by_team(Team& team, const Row<V>& row, const KeyOf<V>* summary, u32* runs,
                                               BlockSpace<V, THREADS>& space, const Spill<V>& spill) {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  constexpr bool ONE_BLOCK = is_same<Team, LocalTeam<V, THREADS>>;
  constexpr Position RESULTS = BlockSpace<V, THREADS>::RESULTS;

  Shortlist<V, u32> list(row);
  Range<Key> range = {};
  if (summary) range = list.keep_best_runs(team, summary, runs);
  const Selection selection(team, list, row.k);
  if (!summary) range = selection.find_range();

  const bool sorts_here = !V::MASK && row.k <= RESULTS;
  const Position room = sorts_here ? min(row.k + row.k / 8 + 4, RESULTS) : row.k;
  const auto cut = selection.find_cut(range, room);
  Candidate<V>* const candidates = ONE_BLOCK ? space.candidates : spill.passing;
  selection.collect(cut, [&](Position slot, Key key, Position i) {
    if constexpr (V::MASK) {
      row.mark(list.position(i));
    } else if (sorts_here) {
      candidates[slot] = Candidate<V>{i, key};
    } else {
      spill.keys[row.task * spill.width + slot] = key;
      spill.positions[row.task * spill.width + slot] = list.position(i);
    }
  });

  if constexpr (!V::MASK) {
    row.pad(row.k + team.thread(), WARP * team.warps());
    if (!sorts_here) {
      if (team.thread() == 0) spill.counts[row.task] = row.k;
    } else if (team.thread() < THREADS) {
      if constexpr (!ONE_BLOCK) {
        for (u32 slot = threadIdx.x; slot < cut.count; slot += THREADS) space.candidates[slot] = spill.passing[slot];
      }
      const auto by_key = [](auto a, auto b) { return a.key < b.key; };
      block_sort<BlockSpace<V, THREADS>::ITEMS>(space.candidates, cut.count, by_key);
      for (u32 rank = threadIdx.x; rank < row.k; rank += THREADS) {
        row.write(rank, list.position(space.candidates[rank].position));
      }
      __syncthreads();
    }
  }
}
