// The top-k kernels. `few_rows` does a small job alone. A large one takes the others in turn: `short_rows` does
// those and lists the rest, `middle_rows` gives a warp to each middle row and to each piece of a long one, and
// `long_rows` (a block to each) and `giant_rows` (the grid to each) finish from the pieces' summaries.
// Within a kernel, a row has one team as its writer.
#pragma once
#include "selection/by_block.cuh"
#include "selection/by_warp.cuh"

constexpr int WARP_KERNEL_THREADS = 128;
constexpr int SHORT_KERNEL_THREADS = 128;
constexpr int GRID_THREADS = 1024;

// The time in which a grid does a small row lets a block go through about this many keys.
constexpr f32 GRID_OVERHEAD = 16384;

struct Counters {
  u64 light, heavy, turns, pieces, long_rows, giant_rows;
  u32 barrier;
};

template <class V> struct LongRow {
  static constexpr PositionOf<V> NO_PIECES = ~PositionOf<V>(0);
  PositionOf<V> task, first_piece;
};

// What `short_rows` leaves to the other kernels. The order of the lists varies, and affects no result.
// Equal rows need no lists: all are long, and each has `row_pieces` pieces.
template <class V> struct Lists {
  using Position = PositionOf<V>;

  Counters* counters;     // They start as zeros.
  Position* middle;       // Light rows, of up to LEADERS_ROW scores; heavy ones fill it from the far end.
  LongRow<V>* long_rows;  // Giant rows fill it from the far end.
  Position* piece_owners;
  KeyOf<V>* summaries;
  u32* runs;
  i64 piece_room;  // Only overlapping rows can exhaust it, and they then go without summaries.
  i64 row_pieces;
  i64 has_grid;  // Whether `giant_rows` will run.

  __device__ LongRow<V> long_row(Position slot) const {
    if (V::ROWS != EQUAL) return long_rows[slot];
    return {slot, row_pieces ? slot * Position(row_pieces) : LongRow<V>::NO_PIECES};
  }

  template <class Team, int THREADS>
  __device__ __forceinline__ void finish(Team& team, const Job& job, Position slot, BlockSpace<V, THREADS>& space,
                                         const Spill<V>& spill) const {
    const LongRow<V> entry = long_row(slot);
    const u64 first = entry.first_piece;
    const KeyOf<V>* summary = entry.first_piece == entry.NO_PIECES ? nullptr : summaries + first * PIECE_KEYS;
    select_by_team(team, Row<V>::load(job, entry.task), summary, runs + first * PIECE_RUNS, space, spill);
  }

  // Lists the lanes' long rows, and shares out the pieces. The whole warp calls.
  __device__ __forceinline__ void add_long_rows(const Row<V>& row, bool is_long) const {
    u64 first = 0, pieces = 0, slot = 0;
    if (is_long) {
      if (row.length > PIECE && gains_from_summary(row)) pieces = ceil_div<Position>(row.length + lead_of(row), PIECE);
      if (pieces) first = atomicAdd(&counters->pieces, pieces);
      const bool summarized = pieces && first + pieces <= u64(piece_room);
      // Giant rows take turns, so one counts as giant only if a job full of its like would still gain.
      const f32 keys = summarized ? run_count(row) + (row.k << run_shift(row)) : row.length;
      const bool giant = has_grid && keys * row.length > GRID_OVERHEAD * row.job.edges * row.job.heads;
      slot = giant ? row.job.tasks - 1 - atomicAdd(&counters->giant_rows, 1ull) : atomicAdd(&counters->long_rows, 1ull);
      long_rows[slot] = {row.task, summarized ? Position(first) : LongRow<V>::NO_PIECES};
    }
    for (u32 lanes = __ballot_sync(ALL_LANES, pieces > 0); lanes; lanes &= lanes - 1) {
      const auto get = [&](u64 mine) { return __shfl_sync(ALL_LANES, mine, __ffs(lanes) - 1); };
      const u64 owner = get(slot), end = min(get(first + pieces), u64(piece_room));
#pragma unroll 1
      for (u64 piece = get(first) + lane_index(); piece < end; piece += WARP) piece_owners[piece] = owner;
    }
  }
};

// A warp to each row; the block then does those that its warps could not.
template <class V, int K> __global__ void __launch_bounds__(WARP_KERNEL_THREADS, 8) few_rows(const Job job) {
  constexpr int WARPS = WARP_KERNEL_THREADS / WARP;
  __shared__ union {
    WarpSpace<V> of_warp[WARPS];
    BlockSpace<V, WARP_KERNEL_THREADS> of_block;
  } space;
  const PositionOf<V> first = PositionOf<V>(blockIdx.x) * WARPS;
  const Row<V> row = Row<V>::load(job, first + uniform_warp());
  const bool fits = V::ROWS == EQUAL || suits_warp(row);
  if (fits && row.task < PositionOf<V>(job.tasks)) select_by_warp<K>(row, space.of_warp[uniform_warp()]);
  if (V::ROWS == EQUAL || !__syncthreads_or(!fits)) return;

  LocalTeam<V, WARP_KERNEL_THREADS> team = {space.of_block.histogram};
#pragma unroll 1
  for (int i = 0; i < WARPS; ++i) {
    const Row<V> other = Row<V>::load(job, first + i);
    if (!suits_warp(other)) select_by_team(team, other, nullptr, nullptr, space.of_block, Spill<V>{});
  }
}

// A thread looks at each row. It does a short one itself if K is the rows' width, or for a mask at least its k.
template <class V, int K>
__global__ void __launch_bounds__(SHORT_KERNEL_THREADS) short_rows(const Job job, const Lists<V> lists) {
  __shared__ u32 listed;
  __shared__ u64 list_start;
  release_next_kernel();
  if (threadIdx.x == 0) listed = 0;
  const Row<V> row = Row<V>::load(job, thread_in_grid());
  const bool wanted = V::MASK ? row.k > 0 : row.task < PositionOf<V>(job.tasks);
  // Long padding is spread over more warps by way of the list.
  const bool is_short = wanted && row.length <= SHORT_ROW && (V::MASK || K > 0 || job.width <= 2 * WARP);
  const bool is_listed = V::ROWS != EQUAL && wanted && !is_short;
  const bool is_light = is_listed && row.length <= LEADERS_ROW && (V::MASK || row.k <= WARP_RESULTS);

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
    const auto leaders = find_leaders<K, 1>(row, 0, by_lane ? row.length : 0);
    if constexpr (V::MASK) {
#pragma unroll
      for (int j = 0; j < K; ++j) {
        if (by_lane && j < row.k) row.mark(leaders.places[j]);
      }
    } else {
      write_lanes<SHORT_KERNEL_THREADS / WARP>(row, leaders.places);  // Later kernels overwrite the longer rows.
    }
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

// Pieces are alike, and are dealt out in turn. Middle rows differ, so warps claim them as they go: first the
// heavy ones, singly, and then batches of light ones, so that all end together.
template <class V, int K>
__global__ void __launch_bounds__(WARP_KERNEL_THREADS, 8) middle_rows(const Job job, const Lists<V> lists) {
  using Position = PositionOf<V>;
  __shared__ WarpSpace<V> spaces[WARP_KERNEL_THREADS / WARP];
  release_next_kernel();
  await_previous_kernel();
  const u32 warps = threads_in_grid() / WARP;
  const Position pieces = V::ROWS != EQUAL ? min(lists.counters->pieces, u64(lists.piece_room)) : lists.piece_room;

#pragma unroll 1
  for (Position piece = uniform_warp() * gridDim.x + blockIdx.x; piece < pieces; piece += warps) {
    const Position owner = V::ROWS != EQUAL ? lists.piece_owners[piece] : piece / Position(lists.row_pieces);
    const LongRow<V> entry = lists.long_row(owner);
    if (entry.first_piece == entry.NO_PIECES) continue;
    const Row<V> row = Row<V>::load(job, entry.task);
    const Position begin = (piece - entry.first_piece) * PIECE, end = min(begin + PIECE, row.length + lead_of(row));
    if (begin < end) summarize(row, begin, end, lists.summaries + u64(entry.first_piece) * PIECE_KEYS);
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

template <class V, int THREADS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS)
long_rows(const Job job, const Lists<V> lists, const Spill<V> spill) {
  __shared__ BlockSpace<V, THREADS> space;
  await_previous_kernel();
  LocalTeam<V, THREADS> team = {space.histogram};
  const PositionOf<V> count = V::ROWS != EQUAL ? lists.counters->long_rows : job.tasks;
#pragma unroll 1
  for (PositionOf<V> slot = blockIdx.x; slot < count; slot += gridDim.x) lists.finish(team, job, slot, space, spill);
}

template <class V>
__global__ void __launch_bounds__(GRID_THREADS) giant_rows(const Job job, const Lists<V> lists, const Spill<V> spill,
                                                           Pack<PositionOf<V>, 4>* meeting) {
  __shared__ BlockSpace<V, GRID_THREADS> space;
  const PositionOf<V> count = V::ROWS != EQUAL ? lists.counters->giant_rows : job.tasks;
  if (count == 0) return;
  GridTeam<V, GRID_THREADS> team(space.histogram, &lists.counters->barrier, meeting);
#pragma unroll 1
  for (PositionOf<V> i = 0; i < count; ++i) lists.finish(team, job, job.tasks - 1 - i, space, spill);
}

// Writes the rows that the shared sort has put in order.
template <class V> __global__ void spilled_rows(const Job job, const Spill<V> spill) {
  const i64 entry = thread_in_grid(), task = entry / spill.width, rank = entry % spill.width;
  if (task < job.tasks && rank < spill.counts[task]) Row<V>::load(job, task).write(rank, spill.positions[entry]);
}
