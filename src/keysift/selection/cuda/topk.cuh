// Segmented top-k, with rows binned by length. `few_rows` does a small job alone. A large job takes the others in
// turn: `short_rows` does those and lists the rest, `network_rows` does runs of rows that are alike and not long,
// `middle_rows` gives a warp to each other middle row and to each piece of a long one, and `long_rows` (a block to
// each) and `giant_rows` (a team of blocks to each) finish from the chunk maxima.
// Within a kernel, one thread group alone writes a row's results, and atomics hand out the slots of the lists.
#pragma once
#include "selection/cuda/by_block.cuh"
#include "selection/cuda/by_network.cuh"
#include "selection/cuda/by_warp.cuh"

namespace ks::selection {

struct Counters {
  u64 light, heavy, turns, pieces, long_rows, giant_rows, tiles;
  u32 barrier;  // Each further team of `giant_rows` has counters of its own, for this alone.
};
static_assert(sizeof(Counters) == COUNTER_BYTES);

template <class V> struct LongRow {
  static constexpr PositionOf<V> NO_PIECES = ~PositionOf<V>(0);
  PositionOf<V> task, first_piece;
};

template <class V> struct WorkLists {
  using Position = PositionOf<V>;
  KS_FIELDS(selection, WorkLists)
  static_assert(sizeof(LongRow<V>) == 2 * sizeof(Position), "topk.py counts on this size");

  __device__ LongRow<V> long_row(Position slot) const {
    if (V::ROWS != EQUAL) return long_rows[slot];
    return {slot, row_pieces ? slot * Position(row_pieces) : LongRow<V>::NO_PIECES};
  }

  // Lists the lanes' long rows, and shares out the pieces. The whole warp calls.
  __device__ __forceinline__ void add_long_rows(const Row<V>& row, bool is_long) const {
    u64 first = 0, pieces = 0, slot = 0;
    if (is_long) {
      if (row.length > PIECE && gains_from_chunks(row)) pieces = ceil_div<Position>(row.length + lead_of(row), PIECE);
      if (pieces) first = atomicAdd(&counters->pieces, pieces);
      const bool chunked = pieces && first + pieces <= u64(piece_room);
      // Giant rows take turns, so one counts as giant only if a job full of its like would still gain.
      const f32 keys = chunked ? chunk_count(row) + (row.k << chunk_shift(row)) : row.length;
      const bool giant = has_grid && keys * row.length > f32(GRID_OVERHEAD) * f32(workload);
      slot = giant ? row.job.tasks - 1 - atomicAdd(&counters->giant_rows, 1ull) : atomicAdd(&counters->long_rows, 1ull);
      long_rows[slot] = {row.task, chunked ? Position(first) : LongRow<V>::NO_PIECES};
    }
    for (u32 lanes = __ballot_sync(ALL_LANES, pieces > 0); lanes; lanes &= lanes - 1) {
      const auto get = [&](u64 mine) { return __shfl_sync(ALL_LANES, mine, __ffs(lanes) - 1); };
      const u64 owner = get(slot), end = min(get(first + pieces), u64(piece_room));
#pragma unroll 1
      for (u64 piece = get(first) + lane_index(); piece < end; piece += WARP) piece_owners[piece] = owner;
    }
  }
};

// A tile is the rows of one block of `short_rows`. `network_rows` takes those of up to `longest` scores.
struct NetworkTile {
  u32 block, longest;
};

struct Network {
  KS_FIELDS(selection, Network)

  // Lists the block's tile if most of its rows gain from a network, and returns the length of the longest that it is
  // to take, or else 0. A warp waits for its longest row, so rows must be alike, but for a few that are left out.
  template <class V> __device__ __forceinline__ u32 claim(const Row<V>& row, bool gains, Counters* counters) const {
    const bool fits = row.length <= u32(longest) && row.k <= u32(k);
    if (2 * __syncthreads_count(fits && gains) < SHORT_KERNEL_THREADS) return 0;
    u32 most = NETWORK_ITEMS;
    while (most < longest && __syncthreads_count(fits && row.length > most) > SHORT_KERNEL_THREADS / 16) most *= 2;
    if (2 * __syncthreads_count(fits && 4 * row.length > most) < SHORT_KERNEL_THREADS) return 0;
    most = min(2 * most, u32(longest));
    if (threadIdx.x == 0) tiles[atomicAdd(&counters->tiles, 1ull)] = {blockIdx.x, most};
    return most;
  }
};

template <class V> struct TopKArguments {
  KS_FIELDS(selection, TopKArguments)

  template <class Group, class Histogram, class Space>
  __device__ __forceinline__ void finish_long_row(Group& group, Histogram& histogram, PositionOf<V> slot,
                                                  Space& space, const Spill<V>& to) const {
    const LongRow<V> entry = lists.long_row(slot);
    const u64 first = entry.first_piece;
    const Row<V> row = Row<V>::load(job, entry.task);
    const bool chunked = entry.first_piece != entry.NO_PIECES && row.k && gains_from_chunks(row);
    const KeyOf<V>* maxima = chunked ? lists.maxima + first * PIECE_CHUNKS : nullptr;
    u32* const chunks = lists.best_chunks + first * PIECE_BEST_CHUNKS;
    select_by_group(group, histogram, row, maxima, chunks, space, to);
  }
};

// Each warp takes a row. After a barrier, the block reuses their shared memory for the rows that they could not do.
template <class V, int K>
__global__ void __launch_bounds__(WARP_KERNEL_THREADS, 8) few_rows(const __grid_constant__ Job job) {
  constexpr int WARPS = WARP_KERNEL_THREADS / WARP;
  __shared__ union {
    WarpSpace<V> of_warp[WARPS];
    BlockSpace<V, WARP_KERNEL_THREADS> of_block;
  } space;
  // Only where `row_ptr` gives the scores' addresses are their loads sure to stay behind the wait.
  if constexpr (V::ROWS != EQUAL) pdl_wait(), pdl_launch_dependents();
  const PositionOf<V> first = PositionOf<V>(blockIdx.x) * WARPS;
  const Row<V> row = Row<V>::load(job, first + uniform_warp());
  const bool fits = V::ROWS == EQUAL || suits_warp(row);
  if (fits && row.task < PositionOf<V>(job.tasks)) select_by_warp<K>(row, space.of_warp[uniform_warp()]);
  if (V::ROWS == EQUAL || !__syncthreads_or(!fits)) return;

  BlockGroup<WARP_KERNEL_THREADS> group;
#pragma unroll 1
  for (int i = 0; i < WARPS; ++i) {
    const Row<V> other = Row<V>::load(job, first + i);
    if (suits_warp(other)) continue;
    select_by_group(group, space.of_block.histogram, other, nullptr, nullptr, space.of_block, Spill<V>{});
  }
}

// A thread looks at each row. It does a short one itself if K is the rows' width, or for a mask at least its k.
template <class V, int K>
__global__ void __launch_bounds__(SHORT_KERNEL_THREADS) short_rows(const __grid_constant__ TopKArguments<V> call) {
  const Job& job = call.job;
  const WorkLists<V>& lists = call.lists;
  __shared__ u32 listed;
  __shared__ u64 list_start;
  pdl_launch_dependents();
  if (threadIdx.x == 0) listed = 0;
  const Row<V> row = Row<V>::load(job, thread_in_grid());
  bool wanted = V::MASK ? row.k > 0 : row.task < PositionOf<V>(job.tasks);
  u32 claimed = 0;
  if (V::ROWS != EQUAL && call.network.k) {
    claimed = call.network.claim(row, wanted && (K == 0 || row.length > SHORT_ROW || row.k > K), lists.counters);
    if (claimed && row.length <= claimed && row.k <= u32(call.network.k)) wanted = false;
  }
  // Long padding is spread over more warps by way of the list.
  const bool is_short = wanted && row.length <= SHORT_ROW && (V::MASK || K > 0 || job.width <= SHORT_WIDTH);
  const bool is_listed = V::ROWS != EQUAL && wanted && !is_short;
  const bool is_light = is_listed && row.length <= REGISTER_ROW && (V::MASK || row.k <= WARP_RESULTS);

  const u32 light_rows = __syncthreads_count(is_light);
  u64 start = 0;
  if (light_rows && threadIdx.x == 0) start = atomicAdd(&lists.counters->light, u64(light_rows));
  if (__any_sync(ALL_LANES, is_listed && !is_light)) {
    const bool is_heavy = is_listed && !is_light && suits_warp(row);
    if (is_heavy) lists.middle[job.tasks - 1 - atomicAdd(&lists.counters->heavy, 1ull)] = row.task;
    lists.add_long_rows(row, is_listed && !is_light && !is_heavy);
  }

  const bool by_lane = K > 0 && is_short && row.k <= K;
  if constexpr (K > 0) {
    if (!claimed) select_by_lane<K>(row, by_lane);
  }
  if constexpr (K == 0 || V::MASK) {
    if (is_short && !by_lane) row.prefetch(0);
    for (u32 lanes = __ballot_sync(ALL_LANES, is_short && !by_lane); lanes; lanes &= lanes - 1) {
      rank_by_warp(row.of_lane(__ffs(lanes) - 1));
    }
  }

  if (light_rows) {
    if (threadIdx.x == 0) list_start = start;
    const u32 slot = is_light ? atomicAdd(&listed, 1u) : 0;
    __syncthreads();
    if (is_light) lists.middle[list_start + slot] = row.task;
  }
}

// Each warp takes a few adjacent rows at a time. It pads those that it leaves, and later kernels overwrite that.
template <class V, int K>
__global__ void __launch_bounds__(WARP_KERNEL_THREADS, 6) network_rows(const __grid_constant__ TopKArguments<V> call) {
  __shared__ NetworkSpace spaces[WARP_KERNEL_THREADS / WARP];
  const u32 shift = call.network.lane_shift;
  pdl_launch_dependents();
  pdl_wait();
  const u64 tasks = V::ROWS == EQUAL ? call.job.tasks : call.lists.counters->tiles * SHORT_KERNEL_THREADS;
#pragma unroll 1
  for (u64 thread = thread_in_grid(); (thread - lane_index()) >> shift < tasks; thread += threads_in_grid()) {
    PositionOf<V> task = thread >> shift;
    NetworkTile tile = {0, ~0u};
    if constexpr (V::ROWS != EQUAL) {
      tile = call.network.tiles[task / SHORT_KERNEL_THREADS];
      task = PositionOf<V>(tile.block) * SHORT_KERNEL_THREADS + task % SHORT_KERNEL_THREADS;
    }
    Row<V> row = Row<V>::load(call.job, task);
    if (row.length > tile.longest || row.k > K) row.k = 0;
    select_by_network<K>(row, 1 << shift, spaces[uniform_warp()]);
  }
}

// Pieces are alike, and are dealt out in turn. Middle rows differ, so warps claim them as they go: first the
// heavy ones, singly, and then batches of light ones, so that all end together.
template <class V, int K>
__global__ void __launch_bounds__(WARP_KERNEL_THREADS, 8) middle_rows(const __grid_constant__ TopKArguments<V> call) {
  const Job& job = call.job;
  const WorkLists<V>& lists = call.lists;
  using Position = PositionOf<V>;
  __shared__ WarpSpace<V> spaces[WARP_KERNEL_THREADS / WARP];
  pdl_launch_dependents();
  pdl_wait();
  const u32 warps = threads_in_grid() / WARP;
  const Position pieces = V::ROWS != EQUAL ? min(lists.counters->pieces, u64(lists.piece_room)) : lists.piece_room;

#pragma unroll 1
  for (Position piece = uniform_warp() * gridDim.x + blockIdx.x; piece < pieces; piece += warps) {
    const Position owner = V::ROWS != EQUAL ? lists.piece_owners[piece] : piece / Position(lists.row_pieces);
    const LongRow<V> entry = lists.long_row(owner);
    if (entry.first_piece == entry.NO_PIECES) continue;
    const Row<V> row = Row<V>::load(job, entry.task);
    const Position begin = (piece - entry.first_piece) * PIECE, end = min(begin + PIECE, row.length + lead_of(row));
    if (begin < end) write_chunk_maxima(row, begin, end, lists.maxima + u64(entry.first_piece) * PIECE_CHUNKS);
  }

  if constexpr (V::ROWS != EQUAL) {
    WarpSpace<V>& space = spaces[uniform_warp()];
    const Position light = lists.counters->light, heavy = lists.counters->heavy;
    const u32 batch = min(light / (4 * warps) + 1, Position(8));
    const Position batches = ceil_div<Position>(light, batch);
    // A warp's first turn is its own number, and it asks for each next one ahead of time.
    Position turn = uniform_warp() * gridDim.x + blockIdx.x;
#pragma unroll 1
    while (turn < heavy + batches) {
      const Position next = lane_index() == 0 ? atomicAdd(&lists.counters->turns, 1ull) + warps : 0;
      const bool is_heavy = turn < heavy;
      const Position first = is_heavy ? job.tasks - 1 - turn : (turn - heavy) * batch;
      const u32 count = is_heavy ? 1 : min(Position(batch), light - first);
      const Row<V> mine = Row<V>::load(job, lists.middle[first + min(lane_index() % 8u, count - 1)]);
      mine.prefetch(lane_index() / 8 * (128 / sizeof(typename V::Score)));
#pragma unroll 1
      for (u32 i = 0; i < count; ++i) select_by_warp<K>(mine.of_lane(i), space);
      turn = __shfl_sync(ALL_LANES, next, 0);
    }
  }
}

// Each block takes a long row at a time.
template <class V, int THREADS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS) long_rows(const __grid_constant__ TopKArguments<V> call) {
  __shared__ BlockSpace<V, THREADS> space;
  pdl_wait();
  BlockGroup<THREADS> block;
  const PositionOf<V> count = V::ROWS != EQUAL ? call.lists.counters->long_rows : call.job.tasks;
#pragma unroll 1
  for (PositionOf<V> i = blockIdx.x; i < count; i += gridDim.x) {
    call.finish_long_row(block, space.histogram, i, space, call.spill);
  }
}

// The blocks of a cooperative grid that share a `blockIdx.y` are a team, which takes one giant row at a time.
template <class V>
__global__ void __launch_bounds__(GRID_THREADS) giant_rows(const __grid_constant__ TopKArguments<V> call) {
  __shared__ BlockSpace<V, GRID_THREADS> space;
  const PositionOf<V> count = V::ROWS != EQUAL ? call.lists.counters->giant_rows : call.job.tasks;
  if (count == 0) return;
  const u32 team = blockIdx.y;
  using Histogram = GridHistogram<PositionOf<V>, GRID_THREADS>;
  static_assert(Histogram::COPIES * Histogram::BINS == GRID_HISTOGRAM_COUNTS);
  static_assert(GridGroup<GRID_THREADS>::SCRATCH_BYTES_PER_BLOCK == GRID_SCRATCH_BYTES_PER_BLOCK);
  GridGroup<GRID_THREADS> grid = {&call.lists.counters[team].barrier, call.grid_scratch + 2 * team * gridDim.x};
  Histogram histogram(grid, space.histogram, call.grid_histogram + team * (GRID_HISTOGRAM_COUNTS / 4));
  Spill<V> spill = call.spill;
  spill.handover += team * space.RESULTS;
#pragma unroll 1
  for (PositionOf<V> i = team; i < count; i += gridDim.y) {
    call.finish_long_row(grid, histogram, call.job.tasks - 1 - i, space, spill);
  }
}

// Each thread writes one result of a row that the merge sort has put in order.
template <class V> __global__ void spilled_rows(const __grid_constant__ TopKArguments<V> call) {
  const Spill<V>& spill = call.spill;
  const i64 entry = thread_in_grid(), task = entry / spill.width, rank = entry % spill.width;
  if (task >= call.job.tasks || rank >= spill.counts[task]) return;
  Row<V>::load(call.job, task).write(rank, spill.positions[entry]);
}

template <class Position> struct FindRowsArguments { KS_FIELDS(selection, FindRowsArguments) };

// Binary searches set row_ptr[group] to the number of sorted ids below `group`. A thread's searches overlap.
template <class Position> __global__ void find_rows(const FindRowsArguments<Position> call) {
  const auto group = [&](int i) { return Position((i64(blockIdx.x) * ROW_SEARCHES + i) * blockDim.x + threadIdx.x); };
  Position low[ROW_SEARCHES] = {};
  for (Position left = call.edges; left; left /= 2) {
#pragma unroll
    for (int i = 0; i < ROW_SEARCHES; ++i) {
      if (call.sorted_ids[low[i] + left / 2] < group(i)) low[i] += left - left / 2;
    }
  }
#pragma unroll
  for (int i = 0; i < ROW_SEARCHES; ++i) {
    if (group(i) <= Position(call.groups)) call.row_ptr[group(i)] = low[i];
  }
}

}  // namespace ks::selection
