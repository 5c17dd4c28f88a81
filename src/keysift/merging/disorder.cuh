#pragma once
#include "merging/precedes.cuh"

// Lowers `*first`, which starts as all ones, to the first position whose key belongs before its left neighbour.
template <class Order>
__global__ void find_disorder(const typename Order::Key* keys, i64 count, i64 row_length, u64* first) {
  for (i64 i = thread_in_grid() + 1; i < count; i += threads_in_grid()) {
    if (Order{}(keys[i], keys[i - 1]) && i % row_length) {
      atomicMin(first, u64(i));
      return;
    }
  }
}
