// The usage of rows and its packed form, which layout.py describes, and the kernels that give each row a thread.
#pragma once
#include "cuda/include/base.cuh"
#include "hashing/eviction/cuda/arguments.py.cuh"
#include "hashing/eviction/layout.py.cuh"
#include "hashing/eviction/tuning.py.cuh"

namespace ks::hashing {

struct alignas(16) Usage {
  i64 last_used;
  u64 uses;

  __device__ u32 clipped_uses() const { return min(uses, u64(MAX_USES)); }
};

struct alignas(16) Entry {
  u64 low, high;

  static __device__ Entry of(u32 uses, i64 last_used, u32 row) {
    return {u64(last_used & 0x7fffffff) << 32 | row, u64(uses) << 32 | last_used >> 31};
  }
  // This comes after the entry of any row.
  static __device__ Entry none() { return {~0ull, ~0ull}; }

  __device__ u32 row() const { return u32(low); }
  __device__ u32 uses() const { return high >> 32; }
  __device__ i64 last_used() const { return i64(u32(high)) << 31 | low >> 32; }
  __device__ bool operator==(Entry other) const { return (high == other.high) & (low == other.low); }
  __device__ bool operator<=(Entry other) const { return high == other.high ? low <= other.low : high < other.high; }
};
static_assert(sizeof(Usage) == ENTRY_BYTES && sizeof(Entry) == ENTRY_BYTES);

struct QueueHeader {
  i64 clock;
  i64 refilled_at;  // The last refill saw this clock.
  Entry limit;
  i64 cursor, length;  // The queue's entries before the cursor are stale.
  u64 young;           // If this exceeds their room, some young entries were lost.
  u64 candidates;
  i64 work;      // The young entries have cost this much since the last refill.
  u32 side;      // The queue is on this side.
  u32 complete;  // The last refill left out no row that could be a victim at its clock.
};
static_assert(sizeof(QueueHeader) <= QUEUE_HEADER_BYTES);

template <class Index> struct ReadUsageArguments { KS_FIELDS(hashing, ReadUsageArguments) };

template <class Index> __global__ void read_usage(const ReadUsageArguments<Index> arguments) {
  i64 i = thread_in_grid();
  if (i >= arguments.length) return;
  i64 row = arguments.ids[i];
  Usage usage = row >= 0 && row < *arguments.rows_in_use ? arguments.usage[row] : Usage{0, 0};
  arguments.last_used[i] = usage.last_used;
  arguments.uses[i] = usage.clipped_uses();
}

template <class Index> struct WriteUsageArguments { KS_FIELDS(hashing, WriteUsageArguments) };

template <class Index> __global__ void write_usage(const WriteUsageArguments<Index> arguments) {
  i64 row = thread_in_grid();
  if (row == 0) *arguments.header = {arguments.clock};
  if (row < arguments.length) arguments.usage[row] = {arguments.last_used[row], u64(arguments.uses[row])};
}

struct HalveArguments { KS_FIELDS(hashing, HalveArguments) };

__global__ void halve_uses(const HalveArguments arguments) {
  i64 row = thread_in_grid();
  if (row < arguments.rows) arguments.usage[row].uses = arguments.usage[row].clipped_uses() / 2;
}

}  // namespace ks::hashing
