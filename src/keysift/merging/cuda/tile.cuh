// Merge Path: each block makes one tile of consecutive outputs.
//
// A batch is merged as one sequence, ordered by row and then by key. So whatever the rows' length, a tile draws on one
// run of the flat `a` and one of the flat `b`, and its only ties to other tiles are the two splits where it is cut.
#pragma once
#include "cuda/include/merge_path.cuh"
#include "cuda/include/precedes.cuh"
#include "cuda/include/staging.cuh"
#include "cuda/include/sync.cuh"
#include "merging/cuda/arguments.py.cuh"

namespace ks::merging {

// ALIGNMENT is that of the reads, in bytes.
template <class T, bool DESCENDING, bool BATCHED_, int THREADS_, int ITEMS_, int ALIGNMENT_> struct Tiling {
  using Key = Bits<T>;
  using Order = Precedes<T, DESCENDING>;
  static constexpr bool BATCHED = BATCHED_;
  static constexpr int THREADS = THREADS_, ITEMS = ITEMS_, SIZE = THREADS_ * ITEMS_, ALIGNMENT = ALIGNMENT_;
  static_assert(ITEMS % 2 == 1, "an odd stride spreads the threads over the banks");
  static_assert(SIZE % 16 == 0 && ALIGNMENT % 16 == 0, "tiles are read and written in whole vectors");
};

template <class Tiling> struct Inputs {
  using Key = typename Tiling::Key;
  KS_FIELDS(merging, Inputs)

  __device__ i64 total() const { return Tiling::BATCHED ? rows * (n + m) : n + m; }
  __device__ i64 row_of(i64 output) const { return Tiling::BATCHED ? output / (n + m) : 0; }

  // Returns how much of the flat `a` goes before a tile. The whole warp calls, in groups of LANES.
  template <int LANES> __device__ __forceinline__ i64 split(i64 tile) const {
    const i64 output = min(tile * Tiling::SIZE, total()), row = row_of(output);
    return row * n + group_merge_path<LANES, Tiling::SIZE>(a + row * n, n, b + row * m, m, output - row * (n + m),
                                                           typename Tiling::Order{});
  }
};

struct Splits {
  KS_FIELDS(merging, Splits)
};

// The part of one row that lies in a tile, as positions in the staged keys.
struct RowPart {
  int a_begin, a_end, b_begin, b_end;
  int first_output;
};

template <class Tiling> struct Tile {
  using Key = typename Tiling::Key;
  static constexpr int THREADS = Tiling::THREADS, ITEMS = Tiling::ITEMS, SIZE = Tiling::SIZE;
  // The extra room is for runs that are not aligned, and for the cursor's look ahead.
  static constexpr int ROOM = SIZE + 4 * Tiling::ALIGNMENT / sizeof(Key);
  static_assert(ROOM <= 65536, "a staged position has 16 bits");

  i64 first;               // The position of the first output.
  int count;               // The number of outputs.
  i64 a_first, b_first;    // Where the two runs begin in the flat inputs.
  i64 a_column, b_column;  // Where they begin within the first row.
  RowPart all, head;       // Where they are staged, and the first row's part of that.
  int n, m;                // The rows' lengths, or SIZE if that is less.

  // Finds the block's two runs and stages them in `keys`.
  __device__ __forceinline__ Tile(const Inputs<Tiling>& inputs, const Splits& splits, Key* keys) {
    __shared__ i64 found[2];
    i64 a_last;
    if (!splits.listed) pdl_wait(), pdl_launch_dependents();
    if (blockIdx.x >= splits.first_listed) {
      pdl_wait();
      a_first = splits.list[blockIdx.x - splits.first_listed];
      a_last = splits.list[blockIdx.x - splits.first_listed + 1];
    } else {
      if (warp_index() == 0) {
        const i64 split = inputs.template split<16>(i64(blockIdx.x) + lane_index() / 16);
        if (lane_index() % 16 == 0) found[lane_index() / 16] = split;
      }
      __syncthreads();
      a_first = found[0];
      a_last = found[1];
    }
    first = i64(blockIdx.x) * SIZE;
    count = min(inputs.total() - first, i64(SIZE));
    b_first = first - a_first;
    // The splits of unsorted input may cross. Clamped, both runs still lie inside the inputs.
    const int a_count = max(i64(0), min(a_last - a_first, i64(count))), b_count = count - a_count;

    const i64 rows = Tiling::BATCHED ? inputs.rows : 1;
    const StagedRun<Key, Tiling::ALIGNMENT> a(inputs.a, rows * inputs.n, a_first, a_count);
    const StagedRun<Key, Tiling::ALIGNMENT> b(inputs.b, rows * inputs.m, b_first, b_count);
    start_staging<THREADS, SIZE>(keys, a, b);
    const int a_begin = a.skew, b_begin = a.vectors * PER_VECTOR<Key> + b.skew;
    head = all = {a_begin, a_begin + a_count, b_begin, b_begin + b_count, 0};

    const i64 row = inputs.row_of(first);
    a_column = a_first - row * inputs.n;
    b_column = b_first - row * inputs.m;
    if constexpr (Tiling::BATCHED) {
      head.a_end = a_begin + min(inputs.n - a_column, i64(a_count));
      head.b_end = b_begin + min(inputs.m - b_column, i64(b_count));
      n = min(inputs.n, i64(SIZE));
      m = min(inputs.m, i64(SIZE));
    }
    finish_staging();
  }

  __device__ __forceinline__ int head_count() const { return head.a_end - head.a_begin + head.b_end - head.b_begin; }
  __device__ __forceinline__ bool in_head(int output) const { return !Tiling::BATCHED || output < head_count(); }

  __device__ __forceinline__ RowPart row_at(int output) const {
    if (in_head(output)) return head;
    const int row = u32(output - head_count()) / u32(n + m);
    const int a = head.a_end + row * n, b = head.b_end + row * m;
    return {a, min(a + n, all.a_end), b, min(b + m, all.b_end), head_count() + row * (n + m)};
  }

  // Replaces the staged runs by their merge, and ends with a barrier. With TRACED, `sources` gets the position at which
  // each output was staged. Each thread merges ITEMS outputs in registers; a barrier parts the reads from the writes.
  template <bool TRACED> __device__ __forceinline__ void merge(Key* keys, u16* sources) const {
    const typename Tiling::Order order;
    const int output = threadIdx.x * ITEMS;
    Key merged[ITEMS];
    if (output < count) {
      const RowPart row = row_at(output);
      const int diagonal = output - row.first_output;
      const int taken = short_merge_path<SIZE / 2>(keys + row.a_begin, row.a_end - row.a_begin, keys + row.b_begin,
                                                   row.b_end - row.b_begin, diagonal, order);
      MergeCursor<Key> cursor(keys, row.a_begin + taken, row.a_end, row.b_begin + diagonal - taken, row.b_end);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if constexpr (Tiling::BATCHED) cursor.renew(n, all.a_end, m, all.b_end);
        int source;
        merged[i] = cursor.next(order, source);
        if constexpr (TRACED) sources[output + i] = source;
      }
    }
    __syncthreads();
    if (output < count) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) keys[output + i] = merged[i];
    }
    __syncthreads();
  }

  __device__ __forceinline__ void store_keys(Key* merged, const Key* keys) const {
    store_staged<THREADS, SIZE>(merged + first, keys, count, [](Key key, int) { return key; });
  }

  // Stores each output's position in the concatenation of its row of `a`, which is `a_length` long, and that of `b`.
  template <class Index>
  __device__ __forceinline__ void store_index(Index* index, const u16* sources, i64 a_length) const {
    store_staged<THREADS, SIZE>(index + first, sources, count, [&](int source, int output) {
      const RowPart row = row_at(output);
      const Index a_origin = in_head(output) ? a_column : 0, b_origin = a_length + (in_head(output) ? b_column : 0);
      return Index(source + (source < all.b_begin ? a_origin - row.a_begin : b_origin - row.b_begin));
    });
  }
};

}  // namespace ks::merging
