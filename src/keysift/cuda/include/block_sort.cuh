// Stable merging and sorting by one block, in place in shared memory.
//
// Thread t owns positions [t * ITEMS, (t + 1) * ITEMS); an odd ITEMS spreads them over the banks. `count` is
// at most blockDim.x * ITEMS, and `items` has room for blockDim.x * ITEMS + 1. No value serves as padding.
// `less` also sees items past `count`, and its answer is then ignored: it must not follow pointers in them.
// The whole block calls, with equal arguments. Each function begins and ends with a barrier.
#pragma once
#include "cuda/include/merge_path.cuh"

namespace ks {

// Each thread puts its share of the merge of items[begin, middle) and items[middle, end) in their place.
// Barriers part the reads from the writes.
template <int ITEMS, class Item, class Less>
__device__ __forceinline__ void merge_neighbours(Item* items, int begin, int middle, int end, Less less) {
  const int first = threadIdx.x * ITEMS;
  Item mine[ITEMS];
  __syncthreads();
  if (first < end) {
    const int taken = merge_path(items + begin, middle - begin, items + middle, end - middle, first - begin, less);
    MergeCursor<Item> cursor(items, begin + taken, middle, middle + first - begin - taken, end);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) mine[i] = cursor.next(less);
  }
  __syncthreads();
  if (first < end) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[first + i] = mine[i];
  }
}

// Merges the sorted runs items[0, middle) and items[middle, count). What lies past `count` is lost.
template <int ITEMS, class Item, class Less>
__device__ __forceinline__ void block_merge(Item* items, int middle, int count, Less less) {
  merge_neighbours<ITEMS>(items, 0, middle, count, less);
  __syncthreads();
}

// Sorts the first `count` of a thread's items. Only neighbours are exchanged, which keeps it stable.
template <int ITEMS, class Item, class Less>
__device__ __forceinline__ void thread_sort(Item (&mine)[ITEMS], int count, Less less) {
#pragma unroll
  for (int sweep = 0; sweep < ITEMS; ++sweep) {
#pragma unroll
    for (int i = sweep & 1; i + 1 < ITEMS; i += 2) {
      const Item left = mine[i], right = mine[i + 1];
      const bool exchange = (i + 1 < count) & less(right, left);
      mine[i] = exchange ? right : left;
      mine[i + 1] = exchange ? left : right;
    }
  }
}

// Sorts items[0, count). What lies past `count` is lost.
template <int ITEMS, class Item, class Less>
__device__ __forceinline__ void block_sort(Item* items, int count, Less less) {
  const int first = threadIdx.x * ITEMS;
  __syncthreads();
  if (first < count) {
    Item mine[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) mine[i] = items[first + i];
    thread_sort(mine, count - first, less);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[first + i] = mine[i];
  }
  for (int threads = 1; threads * ITEMS < count; threads *= 2) {
    const int run = threads * ITEMS;
    const int begin = (threadIdx.x & -(2 * threads)) * ITEMS;
    merge_neighbours<ITEMS>(items, begin, min(begin + run, count), min(begin + 2 * run, count), less);
  }
  __syncthreads();
}

}  // namespace ks
