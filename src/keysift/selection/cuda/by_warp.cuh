// Radix select and enumeration sort by one warp, for rows of up to a few thousand scores.
#pragma once
#include "selection/cuda/by_lane.cuh"
#include "selection/cuda/candidates.cuh"

namespace ks::selection {

// Each warp has this much shared memory to itself.
template <class V> struct WarpSpace {
  SharedHistogram<PositionOf<V>, WARP> histogram;
  union alignas(16) {
    KeyOf<V> maxima[WARP_CHUNKS];
    SortItem<V> items[WARP_RESULTS];
  };
  u16 chunks[PIECE_BEST_CHUNKS];
};

template <class V> __device__ __forceinline__ bool warp_uses_chunks(const Row<V>& row) {
  return row.length > WARP_UNCHUNKED_ROW && gains_from_chunks(row) && row.k <= PIECE / CHUNKED_SCORES_PER_WINNER &&
         chunk_count(row) <= WARP_CHUNKS;
}

template <class V> __device__ __forceinline__ bool suits_warp(const Row<V>& row) {
  if (V::MASK ? row.k == 0 : row.k > WARP_RESULTS) return V::MASK;
  return row.length <= PIECE || (row.length <= PositionOf<V>(row.job.length) && warp_uses_chunks(row));
}

// Each lane keeps K keys in registers. K is 0 or the rows' width; for a mask it may be any number.
template <int K, class V> __device__ __forceinline__ void select_by_warp(const Row<V>& row, WarpSpace<V>& space) {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  if (V::MASK && row.k == 0) return;
  if constexpr (K > 0) {
    if (row.length <= LONGEST_IN_REGISTERS<K> && (!V::MASK || row.k <= K)) return warp_topk<K>(row);
  }
  if ((K == 0 || V::MASK) && row.length <= SHORT_ROW) return rank_by_warp(row);

  const WarpGroup group = {};
  Candidates<V, u16> candidates(row);
  KeyRange<Key> range = {};
  if (V::DRAWN && row.length <= WARP_CHUNKS) {  // These keys cost too much to make again for each pass.
#pragma unroll 1
    for (u32 i = lane_index(); i < row.length; i += WARP) space.maxima[i] = row.key(row.score(i), i);
    group.sync();
    const StoredKeys<V> keys = {row.length, space.maxima};
    const RadixSelect select(group, space.histogram, keys, row.k);
    candidates.lead = 0;
    return candidates.write_unsorted(group, select, select.find_range());
  }
  const bool chunked = warp_uses_chunks(row);
  if (chunked) {
    write_chunk_maxima(row, 0, candidates.end, space.maxima);
    range = candidates.keep_best_chunks(group, space.histogram, space.maxima, space.chunks);
  }
  const RadixSelect select(group, space.histogram, candidates, row.k);
  if (!chunked) range = select.find_range();

  if constexpr (!V::SORTED) {
    candidates.write_unsorted(group, select, range);
  } else {
    const auto threshold = select.find_threshold(range, ceil_div<Position>(row.k, WARP) * WARP);
    select.collect(threshold, [&](Position slot, Key key, Position i) { space.items[slot] = SortItem<V>{i, key}; });
    if (threshold.count <= WARP) {
      const bool exists = lane_index() < threshold.count;
      const SortItem<V> mine = exists ? space.items[lane_index()] : SortItem<V>{0, WORST<V>};
      const u32 rank = rank_among_lanes(mine.key, threshold.count);
      if (rank < row.k) row.write(rank, candidates.position(mine.position));
    } else {
#pragma unroll 1
      for (u32 slot = lane_index(); slot < threshold.count; slot += WARP) {
        const SortItem<V> mine = space.items[slot];
        u32 rank = 0;
#pragma unroll 4
        for (u32 other = 0; other < threshold.count; ++other) rank += space.items[other].beats(mine);
        if (rank < row.k) row.write(rank, candidates.position(mine.position));
      }
    }
    row.pad(row.k + lane_index(), WARP);
    group.sync();
  }
}

}  // namespace ks::selection
