// The state of the queue's LSM tree, as geometry.py lays it out.
#pragma once
#include "queueing/cuda/arguments.py.cuh"
#include "queueing/cuda/keys.cuh"
#include "queueing/geometry.py.cuh"
#include "queueing/tuning.py.cuh"

namespace ks::queueing {

struct Run {
  u32 half, begin, end;
  __device__ u32 length() const { return end - begin; }
  // Returns the run, in the level's other half, that a merge with so many more entries makes.
  __device__ Run with(u32 entries) const { return {half ^ 1, 0, length() + entries}; }
};

struct Contents {
  u32 size, size_high;
  u32 slots_used;
  u32 overflowed;
  Run runs[MAX_LEVELS];
  u32 unused[4];
  __device__ u32 free_slots() const { return slots_used - size; }
  __device__ void add(u32 entries) { slots_used = max(slots_used, size += entries); }
};

struct Header {
  Contents contents;
  u32 barrier;
  u64 tallies[MAX_LEVELS];  // A pop counts here, and leaves zeros.
};
static_assert(SIZE == 0 && SLOTS_USED == 2 && OVERFLOWED == 3 && RUNS == 4, "Contents has its fields at these words");
static_assert(sizeof(Run) == 12 && sizeof(Header) <= 4 * HEADER_WORDS);

// A sorted run of (sort key, slot) pairs, on a level or in scratch memory.
template <class SortKey> struct Span {
  SortKey* sort_keys;
  u32* slots;
  u32 length;

  __device__ Span from(i64 first) const { return {sort_keys + first, slots + first, u32(length - first)}; }
};

template <class SortKey> struct Queue {
  KS_FIELDS(queueing, Queue)

  __device__ u32 room(int level) const { return (starts[level + 1] - starts[level]) / 2; }
  __device__ i64 position(int level, Run run) const { return starts[level] + i64(run.half) * room(level) + run.begin; }
  __device__ u8* record(u32 slot) const { return records + slot * record_bytes; }

  __device__ Span<SortKey> span(int level, Run run) const {
    return {sort_keys + position(level, run), slots + position(level, run), run.length()};
  }
  __device__ Span<SortKey> span(int level, const Contents& contents) const { return span(level, contents.runs[level]); }

  // Returns the slot for the new entry of this number: one from the free stack, or else one that was never used.
  __device__ u32 free_slot(const Contents& contents, u32 number) const {
    return number < contents.free_slots() ? free[contents.free_slots() - 1 - number] : contents.size + number;
  }
};

// One warp copies the contents between the header and shared memory.
__device__ __forceinline__ void copy_contents(Contents& target, const Contents& source) {
  static_assert(sizeof(Contents) == WARP * sizeof(u32));
  if (threadIdx.x < WARP) {
    reinterpret_cast<u32*>(&target)[threadIdx.x] = reinterpret_cast<const u32*>(&source)[threadIdx.x];
  }
}

}  // namespace ks::queueing
