// Merging by rank: an entry's index in a merge is its own index plus how many of each other list go before it.
#pragma once
#include "queueing/cuda/state.cuh"

namespace ks::queueing {

// A sorted list of sort keys, and whether its entries go before an equal one.
template <class SortKey> struct SortedList {
  const SortKey* sort_keys;
  u32 length;
  bool is_older;

  __device__ bool goes_before(SortKey own, SortKey other) const { return (own < other) | (is_older & (own == other)); }
};

// Returns how many entries of the lists `list_at(0)` to `list_at(SEARCHES - 1)` go before this sort key. If that is
// `enough` or more in all lanes, the answer may be any such number. The whole warp calls, with keys that rise by lane.
//
// The warp first narrows each list to the part between its first and last lanes' answers, by 32 probes at a time.
// Those probes also bring into the cache most of what the lanes' own searches then read.
template <class SortKey, class ListAt>
__device__ __forceinline__ u32 count_before(SortKey sort_key, u32 enough, ListAt list_at) {
  const SortKey lowest = __shfl_sync(ALL_LANES, sort_key, 0), highest = __shfl_sync(ALL_LANES, sort_key, WARP - 1);
  SortedList<SortKey> lists[SEARCHES];
  SortKey probed[SEARCHES] = {};
  const auto longest = [&] {
    u32 length = 0;
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) length = max(length, lists[i].length);
    return length;
  };
#pragma unroll
  for (int i = 0; i < SEARCHES; ++i) lists[i] = list_at(i);

  u32 total = 0;
  for (u32 reach = longest(); reach >= 8; reach /= WARP) {
    u32 stride[SEARCHES];
    bool inside[SEARCHES];
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) {
      stride[i] = 1u << (32 - __clz((lists[i].length - 1) / WARP));
      const u32 probe = lane_index() * stride[i] + (stride[i] - 1);
      inside[i] = probe < lists[i].length;
      probed[i] = inside[i] ? lists[i].sort_keys[probe] : 0;
    }
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) {
      const u32 low = __popc(__ballot_sync(ALL_LANES, inside[i] & lists[i].goes_before(probed[i], lowest))) * stride[i];
      const u32 high = __popc(__ballot_sync(ALL_LANES, inside[i] & lists[i].goes_before(probed[i], highest)));
      lists[i].length = min(lists[i].length, high * stride[i] + (stride[i] - 1)) - low;
      lists[i].sort_keys += low;
      total += low;
    }
    if (total >= enough) return total;
  }

  u32 count[SEARCHES] = {};
  for (u32 step = u64(0x80000000u) >> __clz(longest()); step; step /= 2) {
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) {
      if (count[i] + step <= lists[i].length) probed[i] = lists[i].sort_keys[count[i] + step - 1];
    }
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) {
      if ((count[i] + step <= lists[i].length) & lists[i].goes_before(probed[i], sort_key)) count[i] += step;
    }
  }
#pragma unroll
  for (int i = 0; i < SEARCHES; ++i) total += count[i];
  return total;
}

// A window is the first or the last few entries of a run. The n best entries of all are the n best of the first n of
// each run, and the same goes for the worst.
struct Windows {
  i64 position[MAX_LEVELS];
  u32 length[MAX_LEVELS];

  // A barrier must follow.
  template <class SortKey>
  __device__ __forceinline__ void set(const Queue<SortKey>& queue, const Contents& contents, u32 n, bool at_head) {
    if (const int level = threadIdx.x; level < MAX_LEVELS) {
      const Run run = contents.runs[level];
      length[level] = min(n, run.length());
      position[level] = queue.position(level, run) + (at_head ? 0 : run.length() - length[level]);
    }
  }

  __device__ __forceinline__ u32 total() const {
    u32 sum = 0;
#pragma unroll
    for (int level = 0; level < MAX_LEVELS; ++level) sum += length[level];
    return sum;
  }

  template <class SortKey> struct Entry {
    SortKey sort_key;
    u32 slot;
    u32 merged_index;  // Its rank among all windows; at least `end` if that is, or if there is no such entry.
  };

  // Returns entry number `first + lane_index()` of a level's window. The whole warp calls.
  template <class SortKey>
  __device__ __forceinline__ Entry<SortKey> entry(const Queue<SortKey>& queue, int level, u32 first, u32 end) const {
    if (first >= length[level]) return {0, 0, end};
    const u32 index = min(first + lane_index(), length[level] - 1);
    const SortKey sort_key = queue.sort_keys[position[level] + index];
    const u32 slot = queue.slots[position[level] + index];
    u32 before = 0;
    for (int group = 0; group < queue.levels - 1; group += SEARCHES) {
      before += count_before(sort_key, end - first, [&](int i) {
        const int other = min(group + i + (group + i >= level), MAX_LEVELS - 1);  // The very last is never in use.
        return SortedList<SortKey>{queue.sort_keys + position[other], length[other], other < level};
      });
    }
    return {sort_key, slot, first + lane_index() < length[level] ? index + before : end};
  }
};

}  // namespace ks::queueing
