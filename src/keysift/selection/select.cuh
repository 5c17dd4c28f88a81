// Radix selection, by any team, of the k least keys. Among equals the earlier wins.
//
// The keys are numbered from `keys.begin`, which is below 8, to `keys.end`; `keys.quad(i)` reads four of them from a
// multiple of four. Each pass reads them anew and keeps only counts, so no distribution can overflow a buffer.
#pragma once
#include "selection/teams.cuh"

// The least key is `low`, and at least k keys are at most `high`.
template <class Key> struct Range {
  Key low, high;
};

// The winners: the keys below `last`, and the first `ties` of those that equal it. There are `count`.
template <class Key, class Position> struct Cut {
  static constexpr Position ALL_TIES = ~Position(0);
  Key last;
  Position ties, count;
};

template <class Team, class Keys>
class Selection {
  using Key = typename Team::Key;
  using Position = typename Team::Position;
  using Winners = Cut<Key, Position>;
  static constexpr u32 WARP_KEYS = 4 * WARP;

  struct Quad {
    Pack<Key, 4> keys;
    u32 existing;  // A bit for each.
    __device__ bool has(int j) const { return existing >> j & 1; }
  };

  Team& team;
  const Keys& keys;
  const Position k;
  Position start = 0, stop;  // This warp's slice.
  Quad first;                // Often there is no other, and then no pass reads memory.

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

  // The bin that holds the key of this rank, counted from 0. Exactly one thread's bins span that rank.
  __device__ __forceinline__ Bin<Position> find_bin(Position rank) const {
    const auto& local = team.local();
    const auto mine = team.totals();
    const Position sum = Position(mine.at[0]) + mine.at[1] + mine.at[2] + mine.at[3];
    Position of_warp = 0, before = take_numbers(of_warp, sum);
    before += local.reduce(Pair<Position>{of_warp, 0}, Plus(), EARLIER_WARPS).first;
    if (rank - before < sum) {
      Bin<Position> bin = {4 * local.thread(), before, mine.at[0]};
#pragma unroll
      for (int j = 1; j < 4; ++j) {
        if (rank - bin.before >= bin.count) bin = {bin.index + 1, bin.before + bin.count, mine.at[j]};
      }
      local.histogram.found = bin;
    }
    local.sync();
    return local.histogram.found;
  }

  // The lanes take `count` numbers each from the warp's counter, in turn. Returns this lane's first.
  __device__ __forceinline__ static Position take_numbers(Position& counter, Position count) {
    const Position through = counter + warp_inclusive_sum(count);
    counter = __shfl_sync(ALL_LANES, through, WARP - 1);
    return through - count;
  }

 public:
  __device__ __forceinline__ Selection(Team& team, const Keys& keys, Position k)
      : team(team), keys(keys), k(k), stop(keys.end) {
    if constexpr (!Team::ONE_WARP) {
      const Position slice = ceil_div<Position>(keys.end, WARP_KEYS * team.warps()) * WARP_KEYS;
      start = team.warp() * slice;
      stop = min(start + slice, keys.end);
    }
    first = load(start);
  }

  // For k <= 32 a warp's lanes form k or more classes. Each class has a key no greater than the greatest of
  // their least keys, which is a far closer bound than the greatest key of all.
  __device__ __forceinline__ Range<Key> find_range() const {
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
    const Pair<Key> all = team.reduce(Pair<Key>{warp_reduce(least, Min()), high ^ reverse}, Min(), ALL_WARPS);
    return {all.first, all.second ^ reverse};
  }

  // A cut with k winners, or up to `room` where that saves a pass.
  // Each pass spreads the bins over a range of keys, and narrows it to the bin of the k-th key.
  __device__ __forceinline__ Winners find_cut(Range<Key> range, Position room) const {
    if (keys.end - keys.begin <= room) return {~Key(0), Winners::ALL_TIES, keys.end - keys.begin};
    const auto& local = team.local();
    u32* const bins = reinterpret_cast<u32*>(local.histogram.bins);
    Key low = range.low, span = range.high - range.low;
    Position below = 0;
    while (span) {
      const int shift = bit_length(span / Team::BINS);
      local.histogram.bins[local.thread()] = {};
      local.sync();
      sweep([&](const Quad& quad, Position) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Key offset = quad.keys.at[j] - low;
          if (quad.has(j) && offset <= span) atomicAdd(bins + u32(offset >> shift), 1u);
        }
      });
      const Bin<Position> bin = find_bin(k - 1 - below);
      const Key skipped = Key(bin.index) << shift;
      low += skipped;
      span = min(span - skipped, (Key(1) << shift) - 1);
      below += bin.before;
      if (below + bin.count <= room) return {low + span, Winners::ALL_TIES, below + bin.count};
    }
    return {low, k - below, k};
  }

  // Calls take(slot, key, i) for each winner, and ends with a barrier. Slots count up from 0 in order of i: a
  // warp's first follows from the counts of the warps before it.
  template <class Take> __device__ __forceinline__ void collect(Winners cut, Take take) const {
    const auto those = [](const Quad& quad, auto test) {
      u32 bits = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) bits |= u32(test(quad.keys.at[j])) << j;
      return bits & quad.existing;
    };
    const auto may_win = [&](Key key) { return key <= cut.last; };
    const auto is_tied = [&](Key key) { return key == cut.last; };
    const bool too_many_ties = cut.ties != Winners::ALL_TIES;

    Position slots = 0, ties = 0;
    if constexpr (!Team::ONE_WARP) {
      Pair<Position> mine = {0, 0};
      sweep([&](const Quad& quad, Position) {
        mine.first += __popc(those(quad, may_win));
        if (too_many_ties) mine.second += __popc(those(quad, is_tied));
      });
      const Pair<Position> before = team.reduce(reduce_lanes(mine, Plus()), Plus(), EARLIER_WARPS);
      ties = before.second;
      slots = before.first - ties + min(ties, cut.ties);
    }
    sweep([&](const Quad& quad, Position i) {
      u32 wins = those(quad, may_win);
      if (!__any_sync(ALL_LANES, wins)) return;
      if (too_many_ties) {
        const u32 tied = those(quad, is_tied);
        Position tie = take_numbers(ties, __popc(tied));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (tied >> j & 1 && tie++ >= cut.ties) wins ^= 1u << j;
        }
      }
      Position slot = take_numbers(slots, __popc(wins));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (wins >> j & 1) take(slot++, quad.keys.at[j], i + j);
      }
    });
    team.sync();
  }
};
