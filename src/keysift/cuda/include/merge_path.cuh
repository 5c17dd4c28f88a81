// Merge Path: where an output position of a stable merge lies in its two inputs.
//
// `less(x, y)` is a strict weak order, and among equals `a` goes first. `a` and `b` are pointers, or
// anything else with `[]`. Each search returns how many of the first `diagonal` outputs come from `a`.
// Even on unsorted input it reads inside `a` and `b` only, and neither share exceeds its input.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

// One thread's binary search.
template <class Index, class A, class B, class Less>
__device__ __forceinline__ Index merge_path(A a, Index a_count, B b, Index b_count, Index diagonal, Less less) {
  Index low = diagonal > b_count ? diagonal - b_count : 0;
  Index high = diagonal < a_count ? diagonal : a_count;
  while (low < high) {
    const Index middle = (low + high) >> 1;
    if (less(b[diagonal - 1 - middle], a[middle])) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The same in fewer instructions, where the shorter input is known to have at most MOST items.
template <int MOST, class Item, class Less>
__device__ __forceinline__ int short_merge_path(const Item* a, int a_count, const Item* b, int b_count, int diagonal,
                                                Less less) {
  constexpr int SIZE = sizeof(Item);
  const int low = max(diagonal - b_count, 0), range = (min(diagonal, a_count) - low) * SIZE;
  const char *x = reinterpret_cast<const char*>(a + low), *y = reinterpret_cast<const char*>(b + diagonal - low);
  const auto at = [](const char* address) { return *reinterpret_cast<const Item*>(address); };
  int room = range;
#pragma unroll
  for (int left = MOST; left > 0; left /= 2) {
    const int step = (left + 1) / 2 * SIZE;
    if (step <= room && !less(at(y - step), at(x + step - SIZE))) {
      x += step;
      y -= step;
      room -= step;
    }
  }
  return low + u32(range - room) / SIZE;
}

// The first position in [low, high) where a false-then-true `test` holds, or `high`. Each group of LANES
// neighbouring lanes has its own range, and cuts it into LANES + 1 parts a step. The whole warp calls.
template <int LANES, class Test>
__device__ __forceinline__ i64 group_search(i64 low, i64 high, Test test) {
  const int lane = threadIdx.x % LANES;
  const int first_lane = lane_index() - lane;
  while (__any_sync(ALL_LANES, low < high)) {
    const i64 step = (u64)(high - low) / (LANES + 1) + 1;
    const i64 probe = low + (lane + 1) * step - 1;
    const u32 holds = __ballot_sync(ALL_LANES, probe >= high || test(probe)) >> first_lane;
    const int part = holds << (WARP - LANES) ? __ffs(holds) - 1 : LANES;
    low += part * step;
    if (part < LANES && low + step - 1 < high) high = low + step - 1;
  }
  return low;
}

// A search in global memory, where each step is a long wait, by groups as in `group_search`. It first
// tries only multiples of STRIDE: diagonals that are such multiples then share those reads in the cache.
template <int LANES, int STRIDE, class A, class B, class Less>
__device__ __forceinline__ i64 group_merge_path(A a, i64 a_count, B b, i64 b_count, i64 diagonal, Less less) {
  const auto b_goes_first = [&](i64 i) { return less(b[diagonal - 1 - i], a[i]); };
  const i64 low = diagonal > b_count ? diagonal - b_count : 0;
  const i64 high = diagonal < a_count ? diagonal : a_count;
  const i64 bound = STRIDE * group_search<LANES>(ceil_div<u64>(low, STRIDE), ceil_div<u64>(high, STRIDE),
                                                 [&](i64 i) { return b_goes_first(i * STRIDE); });
  return group_search<LANES>(max(low, bound - STRIDE + 1), min(high, bound), b_goes_first);
}

// One thread's walk along the merge of items[a, a_end) and items[b, b_end), in shared memory.
// It reads one item ahead, so `items[a_end]` and `items[b_end]` must be readable; each step past the end of
// the merge reads one further beyond `a_end`.
template <class Item> class MergeCursor {
  // Positions are kept in bytes, which saves an instruction a step.
  static constexpr int SIZE = sizeof(Item);
  const char* items;
  int a, a_end, b, b_end;
  Item a_item, b_item;

  __device__ __forceinline__ Item at(int position) const { return *reinterpret_cast<const Item*>(items + position); }

 public:
  __device__ __forceinline__ MergeCursor(const Item* items, int a, int a_end, int b, int b_end)
      : items(reinterpret_cast<const char*>(items)), a(a * SIZE), a_end(a_end * SIZE), b(b * SIZE),
        b_end(b_end * SIZE), a_item(items[a]), b_item(items[b]) {}

  // The next output; `source` becomes its position in `items`.
  template <class Less> __device__ __forceinline__ Item next(Less less, int& source) {
    const bool from_b = (b < b_end) & ((a >= a_end) | less(b_item, a_item));
    const Item item = from_b ? b_item : a_item;
    const int position = from_b ? b : a;
    source = u32(position) / SIZE;
    const Item following = at(position + SIZE);
    a = from_b ? a : position + SIZE;
    b = from_b ? position + SIZE : b;
    a_item = from_b ? a_item : following;
    b_item = from_b ? following : b_item;
    return item;
  }

  template <class Less> __device__ __forceinline__ Item next(Less less) {
    int source;
    return next(less, source);
  }

  // If both runs are used up, goes on with the two that follow them, of these lengths or up to these limits.
  __device__ __forceinline__ void renew(int a_length, int a_limit, int b_length, int b_limit) {
    if (a == a_end && b == b_end) {
      a_end = min(a_end + a_length * SIZE, a_limit * SIZE);
      b_end = min(b_end + b_length * SIZE, b_limit * SIZE);
    }
  }
};

}  // namespace ks
