// Filtering by chunk maxima: one read of a long row leaves a small part of it, the candidates, to select from.
//
// The row is split into chunks of 2^shift scores, and each chunk's best sort key is kept. Order the chunks by that
// key, and then by position: each of the first k holds a score that beats every score of the others, so the row's
// k best lie in those k chunks. With chunks of about sqrt(length / k) scores, two selections among about
// sqrt(length * k) keys remain, whatever the order of the scores.
//
// Chunks are aligned in memory, so the first and the last may be short. A "cell" is a position in the row plus
// the row's lead, which is the number of scores by which it starts past an aligned octet.
#pragma once
#include "cuda/include/radix_select.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

constexpr int OCTETS = (1 << MAX_CHUNK_SHIFT) / (WARP * OCTET);  // A lane has this many loads under way.
constexpr u32 STEP = WARP * OCTET * OCTETS;
static_assert(OCTET == 8 && 1 << MIN_CHUNK_SHIFT >= OCTET && STEP == 1 << MAX_CHUNK_SHIFT && PIECE % STEP == 0);

template <class V> __device__ __forceinline__ u32 lead_of(const Row<V>& row) {
  return V::HEADS ? 0 : u64(row.address(0)) / sizeof(typename V::Score) % 8;
}

template <class V> __device__ __forceinline__ int chunk_shift(const Row<V>& row) {
  return min(max((bit_length(row.length) - bit_length(row.k)) / 2, MIN_CHUNK_SHIFT), MAX_CHUNK_SHIFT);
}

template <class V> __device__ __forceinline__ PositionOf<V> chunk_count(const Row<V>& row) {
  return ((row.length + lead_of(row) - 1) >> chunk_shift(row)) + 1;
}

template <class V> __device__ __forceinline__ bool gains_from_chunks(const Row<V>& row) {
  return row.k <= row.length / CHUNKED_SCORES_PER_WINNER;
}

// A warp writes the maxima of cells [begin, end), which are multiples of STEP or the row's end. Each chunk has
// one writer; the scores outside whole octets join in after a barrier.
template <class V, class Position = PositionOf<V>, class Key = KeyOf<V>>
__device__ __forceinline__ void write_chunk_maxima(const Row<V>& row, PositionOf<V> begin, PositionOf<V> end,
                                                   Key* maxima) {
  using Score = typename V::Score;
  const int shift = chunk_shift(row);
  const Position lead = lead_of(row);
  const Position odd_cell = lane_index() < 8 ? lane_index() : end / 8 * 8 + lane_index() - 8;
  const bool is_odd = odd_cell >= max(lead, begin) && odd_cell < end && (lane_index() >= 8 || lead);
  const Score odd = is_odd ? row.score(odd_cell - lead) : 0;

#pragma unroll 1
  for (Position step = begin; step < end; step += STEP) {
    const auto cell = [&](int i) { return step + 8 * (lane_index() + WARP * i); };
    const auto is_whole = [&](int i) { return cell(i) >= lead && cell(i) + 8 <= end; };
    Pack<Score, 8> octets[OCTETS];
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      if (!is_whole(i)) continue;
      if constexpr (V::HEADS) {
#pragma unroll
        for (int j = 0; j < 8; ++j) octets[i].at[j] = row.score(cell(i) + j);
      } else {
        octets[i] = reinterpret_cast<const Pack<Score, 8>*>(row.address(cell(0)) - lead)[WARP * i];
      }
    }
    Key best[OCTETS];
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      best[i] = WORST<V>;
      if (!is_whole(i)) continue;
#pragma unroll
      for (int j = 0; j < 8; ++j) best[i] = min(best[i], row.key(octets[i].at[j], cell(i) + j - lead));
    }
#pragma unroll
    for (int apart = 1; apart < OCTETS; apart *= 2) {
#pragma unroll
      for (int i = 0; i < OCTETS; i += 2 * apart) {
        if (8 * WARP * apart < 1 << shift) best[i] = min(best[i], best[i + apart]);
      }
    }
#pragma unroll 1
    for (int apart = 1; apart < min(1 << (shift - 3), WARP); apart *= 2) {
#pragma unroll
      for (int i = 0; i < OCTETS; ++i) best[i] = min(best[i], __shfl_xor_sync(ALL_LANES, best[i], apart));
    }
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      if (cell(i) < end && (cell(i) & ((1u << shift) - 1)) == 0) maxima[cell(i) >> shift] = best[i];
    }
  }
  __syncwarp();
  if (is_odd) atomicMin(&maxima[odd_cell >> shift], row.key(odd, odd_cell - lead));
  __syncwarp();
}

// Gives keys that lie in memory, such as chunk maxima.
template <class V> struct StoredKeys {
  using Key = KeyOf<V>;
  static constexpr u32 begin = 0;
  PositionOf<V> end;
  const KeyOf<V>* keys;

  __device__ __forceinline__ Pack<KeyOf<V>, 4> quad(PositionOf<V> i) const {
    if (i + 4 <= end) return *reinterpret_cast<const Pack<KeyOf<V>, 4>*>(keys + i);
    return {keys[i], keys[min(i + 1, end - 1)], keys[end - 1], 0};
  }
};

// Gives the keys of the cells that may still win, in order: those of the listed chunks, or all if there is no list.
template <class V, class Chunk>
struct Candidates {
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;

  const Row<V>& row;
  u32 lead, begin;
  Position end;
  const Chunk* chunks = nullptr;
  int shift = 0;

  __device__ explicit Candidates(const Row<V>& row)
      : row(row), lead(lead_of(row)), begin(lead), end(lead + row.length) {}

  __device__ __forceinline__ Position position(Position i) const {
    return (chunks ? (Position(chunks[i >> shift]) << shift) + (i & ((1u << shift) - 1)) : i) - lead;
  }

  // One load may take in the neighbouring rows' scores, but nothing outside the array.
  __device__ __forceinline__ Pack<Key, 4> quad(Position i) const {
    using Scores = Pack<typename V::Score, 4>;
    const Position first = position(i);
    Scores scores;
    if (!V::HEADS && row.begin + first < Position(row.job.edges) - 3) {
      scores = *reinterpret_cast<const Scores*>(row.address(first));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) scores.at[j] = row.value(first + j);
    }
    const auto key = [&](int j) { return row.key(scores.at[j], first + j); };
    return {key(0), key(1), key(2), key(3)};
  }

  // Marks the k winners, or writes them in order of position. A draw cannot tell beforehand how many have weight.
  template <class Group, class Select>
  __device__ __forceinline__ void write_unsorted(Group& group, const Select& select, KeyRange<Key> range) const {
    auto threshold = select.find_threshold(range, row.k);
    const bool runs_short = row.is_weightless(threshold.last);
    if constexpr (!V::MASK) row.pad((runs_short ? 0 : row.k) + group.thread_rank(), WARP * group.warps());
    if (runs_short) {
      threshold = {WORST<V> - 1, threshold.ALL_TIES, 0};
      group.sync();
    }
    select.collect(threshold, [&](Position slot, Key, Position i) {
      if constexpr (V::MASK) row.mark(position(i));
      else row.write(slot, position(i));
    });
  }

  // Lists the k best chunks, or a quarter more where that saves a pass. Returns the range of the winners' keys.
  template <class Group, class Histogram>
  __device__ __forceinline__ KeyRange<Key> keep_best_chunks(Group& group, Histogram& histogram, const Key* keys,
                                                            Chunk* list) {
    static_assert(PIECE_BEST_CHUNKS >= PIECE / CHUNKED_SCORES_PER_WINNER * 5 / 4);
    const StoredKeys<V> maxima = {chunk_count(row), keys};
    const RadixSelect select(group, histogram, maxima, row.k);
    const KeyRange<Key> range = select.find_range();
    const auto threshold = select.find_threshold(range, row.k + row.k / 4);
    select.collect(threshold, [&](Position slot, Key, Position chunk) { list[slot] = chunk; });
    chunks = list;
    shift = chunk_shift(row);
    if (list[0] != 0) begin = 0;
    const Position surplus = list[threshold.count - 1] == maxima.end - 1 ? (maxima.end << shift) - end : 0;
    end = (threshold.count << shift) - surplus;
    return {range.low, threshold.last};
  }
};

}  // namespace ks::selection
