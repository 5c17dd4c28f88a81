// A queue's state, as geometry.py lays it out, and the searches that rank an entry among its runs.
#pragma once
#include "runtime/base.cuh"
#include "runtime/order.cuh"

constexpr int MAX_LEVELS = 8;

struct Run {
  u32 half, begin, end;
  __device__ u32 length() const { return end - begin; }
};

struct Contents {
  u32 size, size_high;
  u32 slots_used;
  u32 overflowed;
  Run runs[MAX_LEVELS];
  u32 unused[4];
  __device__ u32 free_slots() const { return slots_used - size; }
};

struct Header {
  Contents contents;
  u32 barrier;
  u32 finished_blocks;     // Zero between kernels,
  u32 popped[MAX_LEVELS];  // and so are these.
};

template <class T> using RankOf = Conditional<sizeof(T) == 8, u64, u32>;

template <class T> __device__ __forceinline__ RankOf<T> rank_of(Bits<T> key, bool largest) {
  return Bits<T>(ordered<T>(key) ^ (largest ? ~Bits<T>(0) : 0));
}

template <class Rank> struct Queue {
  Header* header;
  Rank* ranks;
  u32* slots;
  u32* free;
  u8* records;
  i64 record_bytes, capacity, largest, levels;
  i64 starts[MAX_LEVELS + 1];

  __device__ u32 room(int level) const { return (starts[level + 1] - starts[level]) / 2; }
  __device__ i64 position(int level, Run run) const { return starts[level] + i64(run.half) * room(level) + run.begin; }
  __device__ u8* record(u32 slot) const { return records + slot * record_bytes; }
};

// One warp copies the contents between the header and shared memory.
__device__ __forceinline__ void copy_contents(Contents& target, const Contents& source) {
  static_assert(sizeof(Contents) == WARP * sizeof(u32));
  if (threadIdx.x < WARP) {
    reinterpret_cast<u32*>(&target)[threadIdx.x] = reinterpret_cast<const u32*>(&source)[threadIdx.x];
  }
}

// A sorted list of ranks, and whether its entries go before an equal one.
template <class Rank> struct Rival {
  const Rank* ranks;
  u32 length;
  bool is_older;
};

// Each step of a search is a wait for memory, so a thread runs this many side by side.
constexpr int SEARCHES = 4;

// How many entries of the lists `rival(0)` to `rival(SEARCHES - 1)` go before one of this rank.
template <class Rank, class Rivals> __device__ __forceinline__ u32 count_before(Rank rank, Rivals rival) {
  const Rank* ranks[SEARCHES];
  Rank last[SEARCHES];
  u32 length[SEARCHES], count[SEARCHES], any_length = 0;
#pragma unroll
  for (int i = 0; i < SEARCHES; ++i) {
    const Rival<Rank> list = rival(i);
    ranks[i] = list.ranks;
    last[i] = rank - !list.is_older;
    length[i] = list.is_older || rank ? list.length : 0;
    count[i] = 0;
    any_length |= length[i];
  }
  for (u32 step = any_length ? 0x80000000u >> __clz(any_length) : 0; step; step /= 2) {
    Rank probed[SEARCHES];
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) probed[i] = count[i] + step <= length[i] ? ranks[i][count[i] + step - 1] : 0;
#pragma unroll
    for (int i = 0; i < SEARCHES; ++i) count[i] += (count[i] + step <= length[i]) & (probed[i] <= last[i]) ? step : 0;
  }
  u32 total = 0;
#pragma unroll
  for (int i = 0; i < SEARCHES; ++i) total += count[i];
  return total;
}

// The first or the last few entries of every run. The n best entries of all are the n best of the first n of each,
// and the same goes for the worst.
struct Windows {
  i64 position[MAX_LEVELS];
  u32 length[MAX_LEVELS];

  // A barrier must follow.
  template <class Rank>
  __device__ __forceinline__ void set(const Queue<Rank>& queue, const Contents& contents, u32 n, bool at_head) {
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

  // Where entry `index` of a level's window would stand if all windows were merged.
  template <class Rank>
  __device__ __forceinline__ u32 merged_index(const Queue<Rank>& queue, int level, u32 index, Rank rank) const {
    for (int first = 0; first < queue.levels - 1; first += SEARCHES) {
      index += count_before(rank, [&](int i) {
        const int other = min(first + i + (first + i >= level), MAX_LEVELS - 1);  // The very last is never in use.
        return Rival<Rank>{queue.ranks + position[other], length[other], other < level};
      });
    }
    return index;
  }
};
