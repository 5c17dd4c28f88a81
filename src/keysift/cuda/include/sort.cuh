// A stable merge sort of equal rows of (key, payload) pairs: blocks sort tiles, then each pass doubles the runs.
//
// Passes alternate between the output and a spare copy. How many a row needs follows from its live length, so the
// tiles start on the side from which the last needed pass ends in the output, and later passes skip the row.
// Within a kernel no block writes what another reads.
#pragma once
#include "cuda/include/sync.cuh"
#include "cuda/include/block_sort.cuh"
#include "cuda/sort.py.cuh"

namespace ks {

struct NoPayload {};

template <class Key, class Payload>
struct alignas(2 * (sizeof(Key) > sizeof(Payload) ? sizeof(Key) : sizeof(Payload))) SortPair {
  Key key;
  Payload payload;
};

template <class Key> struct SortPair<Key, NoPayload> {
  Key key;
};

struct ByKey {
  template <class Pair> __device__ bool operator()(const Pair& x, const Pair& y) const { return x.key < y.key; }
};

template <class Key, class Payload> struct SortColumns {
  KS_FIELDS(cuda, SortColumns)
  static constexpr bool HAS_PAYLOADS = !is_same<Payload, NoPayload>;

  __device__ SortPair<Key, Payload> load(i64 at) const {
    if constexpr (HAS_PAYLOADS) return {keys[at], payloads[at]};
    else return {keys[at]};
  }

  __device__ SortPair<Key, Payload> load_or_number(i64 at, i64 position) const {
    if constexpr (HAS_PAYLOADS) return {keys[at], payloads ? payloads[at] : Payload(position)};
    else return {keys[at]};
  }

  __device__ void store(i64 first, const SortPair<Key, Payload>* pairs, int count) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const SortPair<Key, Payload> pair = pairs[i];
      keys[first + i] = pair.key;
      if constexpr (HAS_PAYLOADS) payloads[first + i] = pair.payload;
    }
  }
};

template <class Key, class Payload> struct SortArguments {
  using Columns = SortColumns<Key, Payload>;
  KS_FIELDS(cuda, SortArguments)
};

// Calls `work(row_start, live_length, first, count)` for this block's share of the tiles that hold live pairs.
template <int TILE, class Arguments, class Work>
__device__ __forceinline__ void for_each_tile(const Arguments& sort, Work work) {
  for (i64 row = blockIdx.y; row < sort.rows; row += gridDim.y) {
    const i64 live = sort.live_lengths ? min(sort.live_lengths[row], sort.length) : sort.length;
    for (i64 first = i64(blockIdx.x) * TILE; first < live; first += i64(gridDim.x) * TILE) {
      work(row * sort.length, live, first, int(min(live - first, i64(TILE))));
      __syncthreads();
    }
  }
}

// How many passes join runs of this length into one.
__device__ __forceinline__ int passes_left(i64 run, i64 live) {
  int passes = 0;
  for (; run < live; run *= 2) ++passes;
  return passes;
}

// `input` may be `output`. Without input payloads, each key's is its position in the row.
// Rows shorter than a tile may have fewer than SORT_THREADS threads.
template <class Key, class Payload, int ITEMS>
__global__ void __launch_bounds__(SORT_THREADS) sort_tiles(const SortArguments<Key, Payload> sort) {
  const auto input = sort.input, output = sort.output, spare = sort.spare;
  constexpr int TILE = SORT_THREADS * ITEMS;
  auto* pairs = dynamic_shared<SortPair<Key, Payload>>();
  static_assert(sizeof(*pairs) == alignof(SortPair<Key, Payload>), "sort.py sizes the shared memory so");
  pdl_launch_dependents();
  for_each_tile<TILE>(sort, [&](i64 row_start, i64 live, i64 first, int count) {
#pragma unroll
    for (int step = 0; step < ITEMS; ++step) {
      const int i = step * blockDim.x + threadIdx.x;
      if (i < count) pairs[i] = input.load_or_number(row_start + first + i, first + i);
    }
    block_sort<ITEMS>(pairs, count, ByKey{});
    (passes_left(TILE, live) % 2 ? spare : output).store(row_start + first, pairs, count);
  });
}

// Joins neighbouring runs of `TILE << doublings` pairs.
template <class Key, class Payload, int ITEMS>
__global__ void __launch_bounds__(SORT_THREADS) merge_runs(const SortArguments<Key, Payload> sort) {
  const auto output = sort.output, spare = sort.spare;
  const i64 pass = sort.doublings;
  constexpr int TILE = SORT_THREADS * ITEMS;
  auto* pairs = dynamic_shared<SortPair<Key, Payload>>();
  __shared__ i64 splits[2];
  const i64 run = i64(TILE) << pass;
  pdl_wait();
  pdl_launch_dependents();
  for_each_tile<TILE>(sort, [&](i64 row_start, i64 live, i64 first, int count) {
    if (run >= live) return;
    const bool to_output = passes_left(run, live) % 2;
    const SortColumns<Key, Payload> source = to_output ? spare : output;
    const i64 begin = (first / TILE >> (pass + 1)) * 2 * run;
    const i64 middle = min(begin + run, live), end = min(middle + run, live);
    if (warp_index() == 0) {
      const Key* keys = source.keys + row_start;
      const int side = lane_index() / 16;
      const i64 split = group_merge_path<16, TILE>(keys + begin, middle - begin, keys + middle, end - middle,
                                                   first - begin + side * count, [](Key x, Key y) { return x < y; });
      if (lane_index() % 16 == 0) splits[side] = split;
    }
    __syncthreads();
    const int a_count = splits[1] - splits[0];
    const i64 a_first = row_start + begin + splits[0], b_first = row_start + middle + first - begin - splits[0];
#pragma unroll
    for (int step = 0; step < ITEMS; ++step) {
      const int i = step * SORT_THREADS + threadIdx.x;
      const i64 at = i + (i < a_count ? a_first : b_first - a_count);
      if (i < count) pairs[i] = source.load(at);
    }
    block_merge<ITEMS>(pairs, a_count, count, ByKey{});
    (to_output ? output : spare).store(row_start + first, pairs, count);
  });
}

}  // namespace ks
