// Bitonic top-k by a few lanes for each row, for rows of up to about a thousand scores and K of up to 128.
//
// Each step sorts the next keys with a network, and merges them into the K best so far. A key of 16 bits carries its
// position in its word, and that is all. Keys of 32 bits go alone, which keeps a comparison at two instructions: a
// second read takes the positions of those that reach the k-th, and a search in the sorted keys gives each its rank.
// A warp shares nothing with others.
#pragma once
#include "cuda/include/atomics.cuh"
#include "cuda/include/sorting_network.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

constexpr u32 POSITION_BITS = 13, NO_POSITION = (1 << POSITION_BITS) - 1;
static_assert(NETWORK_ITEMS == 16);

// Each warp has this much shared memory to itself. A row's lists have spare entries, which spread the banks.
struct NetworkSpace {
  u32 keys[WARP * (NETWORK_ITEMS + 1)];
  u16 positions[WARP * (NETWORK_ITEMS + 2)];
};

// Reads a row in runs of NETWORK_ITEMS cells, which are aligned in memory. Cell `lead` is the row's first score.
template <class V> struct RunReader {
  using Score = typename V::Score;
  static constexpr u32 VECTOR = 16 / sizeof(Score);
  const Row<V>& row;
  u32 lead, end;
  bool by_vectors;  // They may take in the neighbouring rows' scores, but nothing outside the array.

  __device__ explicit RunReader(const Row<V>& row) : row(row) {
    lead = V::HEADS || !row.length ? 0 : u64(row.address(0)) % 16 / sizeof(Score);
    end = lead + row.length;
    by_vectors = !V::HEADS && row.begin >= lead &&
                 row.begin - lead + ceil_div(end, VECTOR) * VECTOR <= PositionOf<V>(row.job.edges);
  }

  // Returns a bit for each of the run's cells that is in the row. The others' keys mean nothing.
  __device__ __forceinline__ u32 read(u32 first, u32 (&keys)[NETWORK_ITEMS]) const {
    const u32 existing = first >= end ? 0 : 0xffffu >> (16 - min(end - first, 16u)) & ~0u << (first ? 0 : lead);
    if (by_vectors) {
      const uint4* const source = reinterpret_cast<const uint4*>(row.address(0) - lead + first);
      uint4 vectors[NETWORK_ITEMS / VECTOR] = {};
#pragma unroll
      for (u32 i = 0; i < NETWORK_ITEMS / VECTOR; ++i) {
        if (first + i * VECTOR < end) vectors[i] = __ldg(source + i);
      }
#pragma unroll
      for (u32 i = 0; i < NETWORK_ITEMS; ++i) {
        keys[i] = bit_cast<Pack<Score, VECTOR>>(vectors[i / VECTOR]).at[i % VECTOR];
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < NETWORK_ITEMS; ++i) keys[i] = existing >> i & 1 ? row.score(first + i - lead) : 0;
    }
#pragma unroll
    for (u32 i = 0; i < NETWORK_ITEMS; ++i) keys[i] = row.key(keys[i], first + i - lead);
    return existing;
  }

  // Marks a run's winners four at a time, if the mask is aligned as the scores are. A neighbour may share a word.
  __device__ __forceinline__ bool mark_words(u32 first, u32 wins) const {
    if (V::ROWS == GROUPED || !by_vectors || (row.begin - lead) % 4) return false;
    u32* const words = static_cast<u32*>(row.job.values) + (row.begin - lead + first) / 4;
#pragma unroll
    for (u32 i = 0; i < NETWORK_ITEMS / 4; ++i) {
      const u32 word = (wins >> 4 * i & 15) * 0x204081 & 0x1010101;
      if (word && first + 4 * i >= lead && first + 4 * i + 4 <= end) words[i] = word;
      else if (word) red_or(words + i, word);
    }
    return true;
  }
};

// Counts the keys below `key` among K sorted ones, of which the last is not.
template <int K> __device__ __forceinline__ u32 lower_bound(const u32* keys, u32 key) {
  const u32* at = keys;
#pragma unroll
  for (int step = K / 2; step; step /= 2) {
    if (at[step - 1] < key) at += step;
  }
  return at - keys;
}

// Reads the row again, and finds its winners, given the K best keys. Returns their number.
// It calls take(slot, first, wins) with a bit for each winner in the run of cells from `first`.
template <int K, class V, class Take>
__device__ __forceinline__ u32 collect_winners(const RunReader<V>& reader, u32 cells, u32 lanes, const u32* best,
                                               Take take) {
  const u32 k = reader.row.k, lane = lane_index() & (lanes - 1), last = best[max(k, 1u) - 1];
  const u32 ties = reader.row.is_weightless(last) ? 0 : k - lower_bound<K>(best, last);
  u32 counted = 0;  // Its halves count the better keys and the tied ones.
#pragma unroll 1
  for (u32 base = 0; base < cells; base += lanes * NETWORK_ITEMS) {
    const u32 first = base + lane * NETWORK_ITEMS;
    u32 keys[NETWORK_ITEMS], better = 0, tied = 0;
    const u32 existing = reader.read(first, keys);
#pragma unroll
    for (int i = 0; i < NETWORK_ITEMS; ++i) {
      if (keys[i] < last) better |= 1 << i;
      if (keys[i] == last) tied |= 1 << i;
    }
    better &= existing, tied &= existing;
    const u32 counts = __popc(better) | __popc(tied) << 16;
    u32 through = counts;
#pragma unroll 1
    for (u32 apart = 1; apart < lanes; apart *= 2) {
      const u32 below = __shfl_up_sync(ALL_LANES, through, apart);
      if (lane >= apart) through += below;
    }
    const u32 before = counted + through - counts, earlier_ties = min(before >> 16, ties);
    counted += __shfl_sync(ALL_LANES, through, lane_index() | (lanes - 1));
    u32 surplus = tied;
#pragma unroll 1
    for (u32 tie = earlier_ties; surplus && tie < ties; ++tie) surplus &= surplus - 1;
    take((before & 0xffff) + earlier_ties, first, better | (tied ^ surplus));
  }
  return (counted & 0xffff) + min(counted >> 16, ties);
}

// The warp writes its rows' results together, so as to fill whole lines. Each row has `row.k` positions in its list.
template <int K, class V>
__device__ __forceinline__ void write_lists(const Row<V>& row, u32 lanes, const u16* positions) {
  const u32 width = row.job.width, rows = WARP / lanes;
  const auto write = [&](const Row<V>& other, u32 number, u32 rank) {
    if (other.task >= PositionOf<V>(row.job.tasks)) return;
    other.write(rank, rank < other.k ? positions[number * (K + 2) + rank] : NO_POSITION);
  };
  if constexpr (V::HEADS) {
    const u32 number = lane_index() & (rows - 1);
    const Row<V> other = row.of_lane(number * lanes);
#pragma unroll 4
    for (u32 rank = lane_index() / rows; rank < width; rank += lanes) write(other, number, rank);
  } else {
    const u32 reciprocal = (1 << 20) / width + 1;
#pragma unroll 4
    for (u32 base = 0; base < rows * width; base += WARP) {
      const u32 i = base + lane_index(), number = i * reciprocal >> 20;
      const Row<V> other = row.of_lane(number * lanes % WARP);
      if (number < rows) write(other, number, i - number * width);
    }
  }
}

// Each `lanes` adjacent lanes have the same row, whose k and width are at most K. The whole warp calls.
template <int K, class V>
__device__ __forceinline__ void select_by_network(Row<V> row, u32 lanes, NetworkSpace& space) {
  constexpr int ITEMS = K < NETWORK_ITEMS ? K : NETWORK_ITEMS, LIST_LANES = K / ITEMS;
  constexpr bool PACKED = sizeof(typename V::Score) <= 2 && !V::DRAWN;
  if (row.k == 0) row.length = 0;
  const RunReader<V> reader(row);
  const u32 lane = lane_index() & (lanes - 1), number = lane_index() / lanes, cells = warp_reduce(reader.end, Max());

  u32 best[ITEMS] = {};
#pragma unroll 1
  for (u32 base = 0; base < cells; base += lanes * NETWORK_ITEMS) {
    const u32 first = base + lane * NETWORK_ITEMS;
    u32 words[NETWORK_ITEMS];
    const u32 existing = reader.read(first, words);
#pragma unroll
    for (u32 i = 0; i < NETWORK_ITEMS && PACKED; ++i) {
      words[i] = (words[i] << POSITION_BITS) + (first - reader.lead + i);
    }
    if (__any_sync(ALL_LANES, existing != 0xffff)) {
#pragma unroll
      for (u32 i = 0; i < NETWORK_ITEMS; ++i) words[i] = existing >> i & 1 ? words[i] : ~0u;
    }
    bitonic_sort<LIST_LANES>(words);
    if (base) {
      bitonic_keep_least<LIST_LANES>(best, words);
    } else {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) best[i] = words[i];
    }
  }
#pragma unroll 1
  for (u32 apart = LIST_LANES; apart < lanes; apart *= 2) bitonic_keep_least<LIST_LANES>(best, best, apart);

  // The first LIST_LANES of a row's lanes go on with its list. The others only keep them company in the shuffles.
  u16* const positions = space.positions + number * (K + 2);
  const auto for_list = [&](auto visit) {
    if (lane >= LIST_LANES) return;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) visit(best[i], lane * ITEMS + i);
  };
  bool has_ranks = false;  // It says that each word holds its own rank, which is so where no keys are equal.
  if constexpr (PACKED && V::MASK) {
    for_list([&](u32 word, u32 rank) {
      if (rank < row.k) row.mark(word & NO_POSITION);
    });
  } else if constexpr (PACKED && !V::SORTED) {
    for_list([&](u32& word, u32 rank) { word = rank < row.k ? word & NO_POSITION : NO_POSITION; });
    bitonic_sort<LIST_LANES>(best);
  } else if constexpr (!PACKED) {
    u32* const keys = space.keys + number * (K + 1);
    for_list([&](u32 key, u32 rank) { keys[rank] = key; });
    __syncwarp();
    row.k = collect_winners<K>(reader, cells, lanes, keys, [&](u32 slot, u32 first, u32 wins) {
      if (V::MASK && reader.mark_words(first, wins)) return;
#pragma unroll 1
      for (; wins; wins &= wins - 1) {
        if constexpr (V::MASK) row.mark(first - reader.lead + __ffs(wins) - 1);
        else positions[slot++] = first - reader.lead + __ffs(wins) - 1;
      }
    });
    __syncwarp();
    if constexpr (V::SORTED) {
      bool has_ties = false;
      for_list([&](u32 key, u32 rank) { has_ties |= rank + 1 < row.k && key == keys[rank + 1]; });
      const auto slot_of = [&](u32 rank) { return rank % ITEMS * LIST_LANES + lane; };
      for_list([&](u32& key, u32 rank) { key = slot_of(rank) < row.k ? row.score(positions[slot_of(rank)]) : 0; });
      for_list([&](u32& word, u32 rank) {
        const u32 slot = slot_of(rank);
        word = slot < row.k ? lower_bound<K>(keys, row.key(word, 0)) << POSITION_BITS | positions[slot] : ~0u;
      });
      __syncwarp();
      has_ranks = !__any_sync(ALL_LANES, has_ties);
      if (!has_ranks) bitonic_sort<LIST_LANES>(best);
    }
  }
  if constexpr (!V::MASK) {
    for_list([&](u32 word, u32 rank) {
      if (PACKED || V::SORTED) positions[has_ranks ? min(word >> POSITION_BITS, u32(K)) : rank] = word & NO_POSITION;
    });
    __syncwarp();
    write_lists<K>(row, lanes, space.positions);
    __syncwarp();
  }
}

}  // namespace ks::selection
