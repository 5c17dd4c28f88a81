// The state of the queue's LSM tree, as geometry.py lays it out.
#pragma once
#include "cuda/include/base.cuh"
#include "cuda/include/order.cuh"
#include "queueing/cuda/arguments.py.cuh"
#include "queueing/geometry.py.cuh"
#include "queueing/tuning.py.cuh"

namespace ks::queueing {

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
  u64 tallies[MAX_LEVELS];  // A pop counts here, and leaves zeros.
};
static_assert(SIZE == 0 && SLOTS_USED == 2 && OVERFLOWED == 3 && RUNS == 4, "Contents has its fields at these words");
static_assert(sizeof(Run) == 12 && sizeof(Header) <= 4 * HEADER_WORDS);

template <class T> using SortKeyOf = Conditional<sizeof(T) == 8, u64, u32>;

template <class T> __device__ __forceinline__ SortKeyOf<T> sort_key_of(Bits<T> key, bool largest) {
  return Bits<T>(ordered<T>(key) ^ (largest ? ~Bits<T>(0) : 0));
}

template <class SortKey> struct Queue {
  KS_FIELDS(queueing, Queue)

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

}  // namespace ks::queueing
