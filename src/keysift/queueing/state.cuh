// A queue's state, as geometry.py lays it out.
#pragma once
#include "cuda/include/base.cuh"
#include "cuda/include/order.cuh"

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
  u64 tallies[MAX_LEVELS];  // For a pop; zero between kernels.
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
