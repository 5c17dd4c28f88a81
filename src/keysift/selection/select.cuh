// Radix selection, by any team, of the k least of keys[0, count). Among equals the earlier wins.
//
// `keys` is a pointer or anything else with `[]`, and is read once a pass. Only counts are kept between the
// passes, so no distribution of the keys can overflow a buffer.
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

// Calls visit(key, i, exists) on all lanes at once, for each warp's own slice of the keys, in order.
// Where a lane's key does not exist, it gets the slice's last again.
template <int LOADS = 0, class Team, class Keys, class Position, class Visit>
__device__ __forceinline__ void sweep(const Team& team, const Keys& keys, Position count, Visit visit) {
  constexpr int BATCH = LOADS ? LOADS : Team::ONE_WARP ? 1 : 4;
  Position begin = 0, end = count;
  if constexpr (!Team::ONE_WARP) {
    const Position slice = ceil_div<Position>(count, WARP * team.warps()) * WARP;
    begin = team.warp() * slice;
    end = min(begin + slice, count);
  }
#pragma unroll 1
  for (Position base = begin; base < end; base += WARP * BATCH) {
    const Position i = base + lane_index();
    typename Team::Key batch[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) batch[j] = keys[min(i + WARP * j, end - 1)];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      if (j == 0 || base + WARP * j < end) visit(batch[j], i + WARP * j, i + WARP * j < end);
    }
  }
}

// For k <= 32 a warp's lanes form k or more classes. Each class has a key no greater than the greatest of
// their least keys, which is a far closer bound than the greatest key of all.
template <class Team, class Keys, class Position, class Key = typename Team::Key>
__device__ __forceinline__ Range<Key> find_range(Team& team, const Keys& keys, Position count, Position k) {
  Key least = ~Key(0), greatest = 0;
  sweep(team, keys, count, [&](Key key, Position, bool exists) {
    if (exists) least = min(least, key);
    greatest = max(greatest, key);
  });
#pragma unroll
  for (u32 classes = 16; classes >= 4; classes /= 2) {
    if (k <= classes) least = min(least, __shfl_xor_sync(ALL_LANES, least, classes));
  }
  const Key high = warp_reduce(k <= WARP ? least : greatest, Max());
  const Key reverse = k <= WARP ? 0 : ~Key(0);
  const Pair<Key> all = team.reduce(Pair<Key>{warp_reduce(least, Min()), high ^ reverse}, Min(), ALL_WARPS);
  return {all.first, all.second ^ reverse};
}

// The bin that holds the key of this rank, counted from 0. Exactly one thread's bins span that rank.
template <class Team, class Position>
__device__ __forceinline__ Bin<Position> find_bin(Team& team, Position rank) {
  const auto& local = team.local();
  const auto mine = team.totals();
  const Position sum = Position(mine.at[0]) + mine.at[1] + mine.at[2] + mine.at[3];
  const Position through = warp_inclusive_sum(sum);
  Position before = through - sum;
  if constexpr (!Team::ONE_WARP) {
    before += local.reduce(Pair<Position>{__shfl_sync(ALL_LANES, through, WARP - 1), 0}, Plus(), EARLIER_WARPS).first;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (rank - before < mine.at[i]) local.histogram.found = {4 * local.thread() + i, before, mine.at[i]};
    before += mine.at[i];
  }
  local.sync();
  return local.histogram.found;
}

// A cut with k winners, or up to `room` where that saves a pass.
// Each pass spreads the bins over a range of keys, and narrows it to the bin of the k-th key.
template <class Team, class Keys, class Position, class Key>
__device__ __forceinline__ Cut<Key, Position> find_cut(Team& team, const Keys& keys, Position count, Position k,
                                                       Position room, Range<Key> range) {
  constexpr Position ALL_TIES = Cut<Key, Position>::ALL_TIES;
  if (count <= room) return {~Key(0), ALL_TIES, count};
  const auto& local = team.local();
  u32* const bins = reinterpret_cast<u32*>(local.histogram.bins);
  Key low = range.low, span = range.high - range.low;
  Position below = 0;
  while (span) {
    const int shift = bit_length(span / Team::BINS);
    local.histogram.bins[local.thread()] = {};
    local.sync();
    sweep(team, keys, count, [&](Key key, Position, bool exists) {
      if (exists && key - low <= span) atomicAdd(bins + u32((key - low) >> shift), 1u);
    });
    const Bin<Position> bin = find_bin(team, k - 1 - below);
    const Key skipped = Key(bin.index) << shift;
    low += skipped;
    span = min(span - skipped, (Key(1) << shift) - 1);
    below += bin.before;
    if (below + bin.count <= room) return {low + span, ALL_TIES, below + bin.count};
  }
  return {low, k - below, k};
}

// Calls take(slot, key, i) for each winner, and ends with a barrier. Slots count up from 0 in order of i: a
// warp's first follows from the counts of the warps before it.
template <class Team, class Keys, class Position, class Key, class Take>
__device__ __forceinline__ void collect(Team& team, const Keys& keys, Position count, Cut<Key, Position> cut, Take take) {
  Position slot = 0, ties = 0;
  if constexpr (!Team::ONE_WARP) {
    Pair<Position> mine = {0, 0};
    sweep(team, keys, count, [&](Key key, Position, bool exists) {
      mine.first += exists && key < cut.last;
      mine.second += exists && key == cut.last;
    });
    const Pair<Position> before = team.reduce(reduce_lanes(mine, Plus()), Plus(), EARLIER_WARPS);
    ties = before.second;
    slot = before.first + min(ties, cut.ties);
  }
  sweep(team, keys, count, [&](Key key, Position i, bool exists) {
    bool wins = exists && key <= cut.last;
    if (cut.ties != cut.ALL_TIES) {
      const u32 tied = __ballot_sync(ALL_LANES, wins && key == cut.last);
      wins = wins && (key < cut.last || ties + __popc(tied & lanes_below()) < cut.ties);
      ties += __popc(tied);
    }
    const u32 winners = __ballot_sync(ALL_LANES, wins);
    if (wins) take(slot + __popc(winners & lanes_below()), key, i);
    slot += __popc(winners);
  });
  team.sync();
}
