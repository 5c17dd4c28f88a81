// Checks that rows are sorted. The only write is an atomic minimum, so threads never race.
#pragma once
#include "cuda/include/precedes.cuh"
#include "merging/cuda/arguments.py.cuh"

namespace ks::merging {

template <class Key> struct DisorderArguments {
  KS_FIELDS(merging, DisorderArguments)
};

// Lowers `*first`, which starts as all ones, to the first position whose key belongs before its left neighbour.
template <class T, bool DESCENDING> __global__ void find_disorder(const DisorderArguments<Bits<T>> check) {
  for (i64 i = thread_in_grid() + 1; i < check.size; i += threads_in_grid()) {
    if (Precedes<T, DESCENDING>{}(check.keys[i], check.keys[i - 1]) && i % check.row_length) {
      atomicMin(check.first, u64(i));
      return;
    }
  }
}

}  // namespace ks::merging
