// Radix select by a block or the whole grid, and then a merge sort, for rows of any length and any k.
#pragma once
#include "cuda/include/block_sort.cuh"
#include "selection/cuda/candidates.cuh"

namespace ks::selection {

template <class V, int THREADS> union BlockSpace {
  static_assert(sizeof(SortItem<V>) == (sizeof(KeyOf<V>) + sizeof(PositionOf<V>) == 8 ? 8 : 16), "see topk.py");
  static constexpr int ITEMS = sizeof(SortItem<V>) == 8 ? NARROW_SORT_ITEMS : WIDE_SORT_ITEMS;
  static constexpr u32 RESULTS = THREADS * ITEMS;  // A block sorts at most this many.
  SharedHistogram<PositionOf<V>, THREADS> histogram;
  SortItem<V> items[RESULTS + 1];
};

template <class V> struct Spill { KS_FIELDS(selection, Spill) };

// `maxima` is null if the row has none. Otherwise `chunks` has room for a quarter more than k.
template <class Group, class Histogram, class V, int THREADS>
__device__ __forceinline__ void select_by_group(Group& group, Histogram& histogram, const Row<V>& row,
                                                const KeyOf<V>* maxima, u32* chunks, BlockSpace<V, THREADS>& space,
                                                const Spill<V>& spill) {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  constexpr bool ONE_BLOCK = is_same<Group, BlockGroup<THREADS>>;
  constexpr Position RESULTS = BlockSpace<V, THREADS>::RESULTS;

  Candidates<V, u32> candidates(row);
  KeyRange<Key> range = {};
  if (maxima) range = candidates.keep_best_chunks(group, histogram, maxima, chunks);
  const RadixSelect select(group, histogram, candidates, row.k);
  if (!maxima) range = select.find_range();

  if constexpr (!V::SORTED) {
    candidates.write_unsorted(group, select, range);
  } else {
    const bool sorts_here = row.k <= RESULTS;
    const auto threshold = select.find_threshold(range, sorts_here ? min(row.k + row.k / 8 + 4, RESULTS) : row.k);
    SortItem<V>* const items = ONE_BLOCK ? space.items : spill.handover;
    select.collect(threshold, [&](Position slot, Key key, Position i) {
      if (sorts_here) {
        items[slot] = SortItem<V>{i, key};
      } else {
        if (spill.keys) spill.keys[row.task * spill.width + slot] = key;
        else spill.scores[row.task * spill.width + slot] = row.score(candidates.position(i));
        spill.positions[row.task * spill.width + slot] = candidates.position(i);
      }
    });
    row.pad(row.k + group.thread_rank(), WARP * group.warps());
    if (!sorts_here) {
      if (group.thread_rank() == 0) spill.counts[row.task] = row.k;
    } else if (group.thread_rank() < THREADS) {
      if constexpr (!ONE_BLOCK) {
        for (u32 slot = threadIdx.x; slot < threshold.count; slot += THREADS) space.items[slot] = spill.handover[slot];
      }
      const auto by_key = [](auto a, auto b) { return a.key < b.key; };
      block_sort<BlockSpace<V, THREADS>::ITEMS>(space.items, threshold.count, by_key);
      for (u32 rank = threadIdx.x; rank < row.k; rank += THREADS) {
        row.write(rank, candidates.position(space.items[rank].position));
      }
      __syncthreads();
    }
  }
}

}  // namespace ks::selection
