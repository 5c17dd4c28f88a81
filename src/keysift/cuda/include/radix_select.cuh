// Radix select of the k least sort keys, by any thread group. Among equal keys the earlier wins.
//
// `Keys` is the source of the keys. They are numbered from `keys.begin`, which is below 8, to `keys.end`, and
// `keys.quad(i)` reads four of them from a multiple of four. Each pass reads them anew and keeps only counts, so no
// distribution can overflow a buffer.
#pragma once
#include "cuda/include/groups.cuh"

namespace ks {

template <class Count> struct alignas(16) HistogramBin {
  Count index, before, count;  // `before` sums the earlier bins.
};

// A histogram has four bins for each thread of a warp or block. Threads count into `local().bins`, and `totals` waits
// for the whole group and returns the calling thread's four.
template <class Count, int THREADS> struct SharedHistogram {
  static constexpr int BINS = 4 * THREADS;
  Pack<u32, 4> bins[THREADS];
  HistogramBin<Count> found;

  __device__ SharedHistogram& local() { return *this; }

  __device__ Pack<u32, 4> totals(LocalGroup<THREADS> group) const {
    group.sync();
    return bins[group.thread_rank()];
  }
};

// Blocks add their counts to a copy in global memory. A copy is cleared before one grid barrier, filled before the
// next and read before the third, so three copies take turns.
template <class Count, int THREADS> struct GridHistogram {
  static constexpr int BINS = 4 * THREADS, COPIES = 3;
  SharedHistogram<Count, THREADS>& block;
  Pack<Count, 4>* copies;  // [COPIES][THREADS]
  u32 turn = 0;

  __device__ GridHistogram(const GridGroup<THREADS>& grid, SharedHistogram<Count, THREADS>& block,
                           Pack<Count, 4>* copies) : block(block), copies(copies) {
    if (blockIdx.x == 0) copies[threadIdx.x] = {};
    grid.sync();
  }

  __device__ SharedHistogram<Count, THREADS>& local() { return block; }

  __device__ Pack<Count, 4> totals(const GridGroup<THREADS>& grid) {
    const Pack<u32, 4> mine = block.totals(grid.local());
    Pack<Count, 4>& total = copies[turn * THREADS + threadIdx.x];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (mine.at[i]) atomicAdd(&total.at[i], Count(mine.at[i]));
    }
    turn = (turn + 1) % COPIES;
    if (blockIdx.x == 0) copies[turn * THREADS + threadIdx.x] = {};
    grid.sync();
    return total;
  }
};

// The least key is `low`, and at least k keys are at most `high`.
template <class Key> struct KeyRange {
  Key low, high;
};

// The `count` winners are the keys below `last`, and the first `ties` of those that equal it.
template <class Key, class Position> struct SelectThreshold {
  static constexpr Position ALL_TIES = ~Position(0);
  Key last;
  Position ties, count;
};

template <class Group, class Histogram, class Keys>
class RadixSelect {
  using Key = typename Keys::Key;
  using Position = decltype(Keys::end);
  using Threshold = SelectThreshold<Key, Position>;
  static constexpr u32 WARP_KEYS = 4 * WARP;

  struct Quad {
    Pack<Key, 4> keys;
    u32 existing;  // Bit j says whether key j exists.
    __device__ bool has(int j) const { return existing >> j & 1; }
  };

  Group& group;
  Histogram& histogram;
  const Keys& keys;
  const Position k;
  Position start = 0, stop;  // They bound this warp's slice.
  Quad first;                // Often a lane has no other quad, and then no pass reads memory.

  __device__ __forceinline__ Quad load(Position base) const {
    const Position i = base + 4 * lane_index();
    if (i >= stop) return {};
    const u32 before = i < keys.begin ? keys.begin - i : 0, left = min(stop - i, Position(4));
    return {keys.quad(i), ((1u << left) - 1) >> before << before};
  }

  // Calls visit(quad, i) on all lanes at once, along the warp's slice.
  template <class Visit> __device__ __forceinline__ void sweep(Visit visit) const {
    Quad quad = first;
#pragma unroll 1
    for (Position base = start; base < stop; base += WARP_KEYS) {
      const Quad next = load(base + WARP_KEYS);
      visit(quad, base + 4 * lane_index());
      quad = next;
    }
  }

  // Returns the bin that holds the key of this rank, counted from 0. Exactly one thread's bins span that rank.
  __device__ __forceinline__ HistogramBin<Position> find_bin(Position rank) const {
    const auto local = group.local();
    const auto mine = histogram.totals(group);
    const Position sum = Position(mine.at[0]) + mine.at[1] + mine.at[2] + mine.at[3];
    Position of_warp = 0, before = take_numbers(of_warp, sum);
    before += local.reduce(TwoValues<Position>{of_warp, 0}, Plus(), EARLIER_WARPS).first;
    if (rank - before < sum) {
      HistogramBin<Position> bin = {4 * local.thread_rank(), before, mine.at[0]};
#pragma unroll
      for (int j = 1; j < 4; ++j) {
        if (rank - bin.before >= bin.count) bin = {bin.index + 1, bin.before + bin.count, mine.at[j]};
      }
      histogram.local().found = bin;
    }
    local.sync();
    return histogram.local().found;
  }

  // The lanes take `count` numbers each from the warp's counter, in turn. Returns this lane's first.
  __device__ __forceinline__ static Position take_numbers(Position& counter, Position count) {
    const Position through = counter + warp_inclusive_sum(count);
    counter = __shfl_sync(ALL_LANES, through, WARP - 1);
    return through - count;
  }

 public:
  __device__ __forceinline__ RadixSelect(Group& group, Histogram& histogram, const Keys& keys, Position k)
      : group(group), histogram(histogram), keys(keys), k(k), stop(keys.end) {
    if constexpr (!Group::ONE_WARP) {
      const Position slice = ceil_div<Position>(keys.end, WARP_KEYS * group.warps()) * WARP_KEYS;
      start = group.warp_rank() * slice;
      stop = min(start + slice, keys.end);
    }
    first = load(start);
  }

  // For k <= 32 a warp's lanes form k or more classes. Each class has a key no greater than the greatest of
  // their least keys, which is a far closer bound than the greatest key of all.
  __device__ __forceinline__ KeyRange<Key> find_range() const {
    Key least = ~Key(0), greatest = 0;
    sweep([&](const Quad& quad, Position) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (quad.has(j)) least = min(least, quad.keys.at[j]), greatest = max(greatest, quad.keys.at[j]);
      }
    });
    const bool by_classes = k <= WARP && keys.end >= 8 * (k + 1);
    if (by_classes) {
#pragma unroll
      for (u32 classes = 16; classes >= 4; classes /= 2) {
        if (k <= classes) least = min(least, __shfl_xor_sync(ALL_LANES, least, classes));
      }
    }
    const Key high = warp_reduce(by_classes ? least : greatest, Max()), reverse = by_classes ? 0 : ~Key(0);
    const auto all = group.reduce(TwoValues<Key>{warp_reduce(least, Min()), high ^ reverse}, Min(), ALL_WARPS);
    return {all.first, all.second ^ reverse};
  }

  // Returns a threshold that k keys pass, or up to `room` keys where that saves a pass.
  // Each pass spreads the bins over a range of keys, and narrows it to the bin of the k-th key.
  __device__ __forceinline__ Threshold find_threshold(KeyRange<Key> range, Position room) const {
    if (keys.end - keys.begin <= room) return {~Key(0), Threshold::ALL_TIES, keys.end - keys.begin};
    const auto local = group.local();
    u32* const bins = reinterpret_cast<u32*>(histogram.local().bins);
    Key low = range.low, span = range.high - range.low;
    Position below = 0;
    while (span) {
      const int shift = bit_length(span / Histogram::BINS);
      histogram.local().bins[local.thread_rank()] = {};
      local.sync();
      sweep([&](const Quad& quad, Position) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Key offset = quad.keys.at[j] - low;
          if (quad.has(j) && offset <= span) atomicAdd(bins + u32(offset >> shift), 1u);
        }
      });
      const HistogramBin<Position> bin = find_bin(k - 1 - below);
      const Key skipped = Key(bin.index) << shift;
      low += skipped;
      span = min(span - skipped, (Key(1) << shift) - 1);
      below += bin.before;
      if (below + bin.count <= room) return {low + span, Threshold::ALL_TIES, below + bin.count};
    }
    return {low, k - below, k};
  }

  // Calls take(slot, key, i) for each winner, and ends with a barrier. Slots count up from 0 in order of i: a
  // warp's first follows from the counts of the warps before it.
  template <class Take> __device__ __forceinline__ void collect(Threshold threshold, Take take) const {
    const auto those = [](const Quad& quad, auto test) {
      u32 bits = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) bits |= u32(test(quad.keys.at[j])) << j;
      return bits & quad.existing;
    };
    const auto may_win = [&](Key key) { return key <= threshold.last; };
    const auto is_tied = [&](Key key) { return key == threshold.last; };
    const bool too_many_ties = threshold.ties != Threshold::ALL_TIES;

    Position slots = 0, ties = 0;
    if constexpr (!Group::ONE_WARP) {
      TwoValues<Position> mine = {0, 0};
      sweep([&](const Quad& quad, Position) {
        mine.first += __popc(those(quad, may_win));
        if (too_many_ties) mine.second += __popc(those(quad, is_tied));
      });
      const TwoValues<Position> before = group.reduce(reduce_lanes(mine, Plus()), Plus(), EARLIER_WARPS);
      ties = before.second;
      slots = before.first - ties + min(ties, threshold.ties);
    }
    sweep([&](const Quad& quad, Position i) {
      u32 wins = those(quad, may_win);
      if (!__any_sync(ALL_LANES, wins)) return;
      if (too_many_ties) {
        const u32 tied = those(quad, is_tied);
        Position tie = take_numbers(ties, __popc(tied));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (tied >> j & 1 && tie++ >= threshold.ties) wins ^= 1u << j;
        }
      }
      Position slot = take_numbers(slots, __popc(wins));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (wins >> j & 1) take(slot++, quad.keys.at[j], i + j);
      }
    });
    group.sync();
  }
};

}  // namespace ks
