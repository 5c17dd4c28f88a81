// Enumeration sort by one block, in shared memory: a key's rank is the number of greater keys. For short lists this
// takes fewer barriers than the merge sort of block_sort.cuh.
//
// The sorts put the greatest key first, and end with a barrier. Their keys must be distinct and below 2^63, so no two
// threads write the same rank. Lists are aligned to 16 bytes. The whole block calls, with equal arguments.
#pragma once
#include "cuda/include/collective.cuh"

namespace ks {

// Counts the keys from the even position `start` to `end` that exceed one. It reads pairs, `step` keys apart.
__device__ __forceinline__ int count_greater(const u64* keys, int start, int end, int step, u64 key) {
  int greater = 0;
#pragma unroll 4
  for (int at = start; at + 1 < end; at += step) {
    auto pair = *reinterpret_cast<const Pack<u64, 2>*>(keys + at);
    greater += int((key - pair.at[0]) >> 63) + int((key - pair.at[1]) >> 63);
  }
  return greater + (start < end && end % 2 && (end - 1 - start) % step == 0 && keys[end - 1] > key);
}

// Sorts `keys` into `sorted`. Four threads count for each key.
template <int THREADS> __device__ __forceinline__ void block_enumeration_sort(const u64* keys, int count, u64* sorted) {
#pragma unroll 1
  for (int first = warp_index() * WARP / 4; first < count; first += THREADS / 4) {
    int at = first + lane_index() / 4;
    u64 key = keys[min(at, count - 1)];
    int rank = count_greater(keys, lane_index() % 4 * 2, count, 8, key);
    rank += __shfl_xor_sync(ALL_LANES, rank, 1);
    rank += __shfl_xor_sync(ALL_LANES, rank, 2);
    if (at < count && lane_index() % 4 == 0) sorted[rank] = key;
  }
  __syncthreads();
}

// Puts the k greatest keys first, in order: a bucket sort into `spare`, and then an enumeration sort of each bucket.
// `bucket_of(key)` is below 2 * THREADS and never rises as keys rise. Each bucket's cursor must start as zero.
template <int THREADS, class BucketOf>
__device__ __forceinline__ void block_bucket_sort(
    u64* keys, int count, int k, BucketOf bucket_of, u64* spare, u32* cursors, u32* scan_scratch) {
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += THREADS) atomicAdd(cursors + bucket_of(keys[at]), 1u);
  __syncthreads();
  auto& pair = reinterpret_cast<Pack<u32, 2>*>(cursors)[threadIdx.x];
  auto sizes = pair;
  u32 before = block_scan(sizes.at[0] + sizes.at[1], scan_scratch).before;
  pair = {{before, before + sizes.at[0]}};
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += THREADS) spare[atomicAdd(cursors + bucket_of(keys[at]), 1u)] = keys[at];
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += THREADS) {
    u64 key = spare[at];
    int bucket = bucket_of(key), start = bucket ? cursors[bucket - 1] : 0;
    if (start >= k) break;
    start &= ~1;  // All keys before the bucket are greater, so one of them may be counted with it.
    keys[start + count_greater(spare, start, cursors[bucket], 2, key)] = key;
  }
  __syncthreads();
}

// Finds the k-th greatest of THREADS / 4 keys, which may repeat: it is the least of all the threads' results.
// Four threads count for each key, and there is no barrier.
template <int THREADS> __device__ __forceinline__ u32 enumeration_select(int k, const u32* keys) {
  static_assert(THREADS % 64 == 0);
  u32 own = keys[threadIdx.x / 4];
  int greater = 0;
#pragma unroll
  for (int i = 0; i < THREADS / 64; ++i) {
    auto others = reinterpret_cast<const Pack<u32, 4>*>(keys)[4 * i + threadIdx.x % 4];
#pragma unroll
    for (u32 other : others.at) greater -= int((u64(own) - other) >> 32);
  }
  greater += __shfl_xor_sync(ALL_LANES, greater, 1);
  greater += __shfl_xor_sync(ALL_LANES, greater, 2);
  return greater < k ? own : ~0u;
}

}  // namespace ks
