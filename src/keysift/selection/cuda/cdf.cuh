// Weighted draws with replacement from CSR rows, by inverting the CDF. Weights become whole numbers, whose sums are the
// same in any order. Weighted draws without replacement are a top-k; see `race_key`.
//
// `weighted_rows` gives a lane to each short row and a warp to each middle one, and lists the long ones. Those are cut
// into pieces, each with a CDF of its own in the workspace. A warp finds the greatest weight of a piece, a warp builds
// a piece's CDF, and the draws search first the pieces' totals and then a piece.
#pragma once
#include "cuda/include/atomics.cuh"
#include "cuda/include/groups.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

template <class V> __device__ __forceinline__ f64 weight_at(const Row<V>& row, u64 i) {
  f64 given;
  if constexpr (sizeof(typename V::Type) == 8) given = bit_cast<f64>(row.score(i));
  else given = to_f32(bit_cast<typename V::Type>(row.score(i)));
  return given > 0 ? given : 0.0;
}

// Returns the greatest `number(i)` for `i` below `length`. None may be negative, so that their bits sort as they do.
template <int THREADS, class Number> __device__ __forceinline__ f64 greatest_of(u64 length, Number number) {
  const LocalGroup<THREADS> group;
  u64 most = 0;
#pragma unroll 16
  for (u64 i = group.thread_rank(); i < length; i += THREADS) most = max(most, bit_cast<u64>(number(i)));
  return bit_cast<f64>(group.reduce(TwoValues<u64>{warp_reduce(most, Max()), 0}, Max(), ALL_WARPS).first);
}

// Gives the whole number for each weight from `first` on, in a row whose greatest is `largest`.
template <class V> struct Masses {
  const Row<V>& row;
  f64 largest;
  u64 first = 0;
  f64 scale = f64(1ull << (62 - bit_length(u64(row.length))));
  f64 lift = largest < 0x1p-500 ? 0x1p600 : 1.0, factor = scale / (largest * lift);

  __device__ __forceinline__ u64 operator()(u64 i) const {
    const f64 given = weight_at(row, first + i);
    return given == 0 ? 0 : u64(given == largest ? scale : given * lift * factor);
  }
};

// Returns the mass in [pick, end) that covers a point, and leaves the point's offset within it.
template <class Mass> __device__ __forceinline__ u64 linear_search(const Mass& mass, u64 pick, u64 end, u64& point) {
  for (; pick + 1 < end && point >= mass(pick); ++pick) point -= mass(pick);
  return pick;
}

// Splits `length` masses into chunks, and keeps their running sums. A search then walks through one chunk.
template <int THREADS, class Mass> struct Cdf {
  static constexpr u64 MOST_CHUNKS = THREADS == WARP ? CDF_WARP_CHUNKS : CDF_BLOCK_CHUNKS;
  Mass mass;
  u64 length;
  u64* sums;
  u32 each = min(ceil_div<u64>(length + 1, THREADS), MOST_CHUNKS / THREADS), chunks = each * THREADS;
  u64 chunk = ceil_div<u64>(length, chunks);

  // A group of THREADS calls, and ends with a barrier.
  __device__ __forceinline__ void build() const {
    const LocalGroup<THREADS> group;
    u64 sum = 0;
    group.sync();
#pragma unroll 1
    for (u32 number = group.thread_rank() * each; number < (group.thread_rank() + 1) * each; ++number) {
#pragma unroll 8
      for (u64 i = number * chunk; i < min((number + 1) * chunk, length); ++i) sum += mass(i);
      sums[number] = sum;
    }
    const u64 through = warp_inclusive_sum(sum), of_warp = __shfl_sync(ALL_LANES, through, WARP - 1);
    const u64 before = through - sum + group.reduce(TwoValues<u64>{of_warp, 0}, Plus(), EARLIER_WARPS).first;
    for (u32 i = 0; i < each; ++i) sums[group.thread_rank() * each + i] += before;
    group.sync();
  }

  __device__ u64 total() const { return sums[chunks - 1]; }

  // Works like `linear_search` on all the masses.
  __device__ __forceinline__ u64 find(u64& point) const {
    u32 low = 0;
    for (u32 count = chunks; count; count /= 2) {
      if (sums[low + count / 2] <= point) low += count - count / 2;
    }
    point -= low ? sums[low - 1] : 0;
    return linear_search(mass, low * chunk, min((low + 1) * chunk, length), point);
  }
};

// Several groups of threads may each make a share of one row's draws.
struct Share {
  u32 number, count;

  template <int THREADS, class V, class Find>
  __device__ __forceinline__ void draw(const Row<V>& row, u64 total, Find find) const {
    for (u64 i = number * THREADS + threadIdx.x % THREADS; i < row.job.width; i += count * THREADS) {
      u64 point = random_below(row.stream, i, total);
      row.write(i, total ? find(point) : row.length);
    }
  }
};

template <int THREADS, class V> __device__ __forceinline__ void draw_by_cdf(const Row<V>& row, Share share, u64* sums) {
  const f64 largest = greatest_of<THREADS>(row.length, [&](u64 i) { return weight_at(row, i); });
  const Cdf<THREADS, Masses<V>> cdf = {{row, largest}, row.length, sums};
  cdf.build();
  share.draw<THREADS>(row, cdf.total(), [&](u64 point) { return cdf.find(point); });
}

// The first `count` lanes each sum their own row if it is short, and then all lanes share out those rows' draws.
template <class V> __device__ __forceinline__ void draw_by_lanes(const Row<V>& own, u32 count, Share share) {
  const u32 length = own.length <= CDF_LANE_ROW ? own.length : 0;
  f64 largest = 0;
  for (u32 i = 0; i < length; ++i) largest = max(largest, weight_at(own, i));
  const Masses<V> masses = {own, largest};
  u64 total = 0;
  for (u32 i = 0; i < length; ++i) total += masses(i);
  const u64 width = own.job.width, draws = count * width;
  for (u64 draw = share.number * WARP + lane_index(); draw - lane_index() < draws; draw += share.count * WARP) {
    const u32 lane = min(draw, draws - 1) / width;
    const Row<V> row = own.of_lane(lane);
    const Masses<V> mass = {row, __shfl_sync(ALL_LANES, largest, lane)};
    const u64 whole = __shfl_sync(ALL_LANES, total, lane), i = draw - lane * width;
    u64 point = random_below(row.stream, i, whole);
    if (draw >= draws || row.length > CDF_LANE_ROW) continue;
    row.write(i, whole ? linear_search(mass, 0, row.length, point) : row.length);
  }
}

struct CdfCounters {
  u64 long_rows, pieces;
};

struct CdfRow {
  u64 task, first_piece, largest;  // The last holds the bits of the greatest weight.
};
static_assert(sizeof(CdfCounters) <= COUNTER_BYTES && sizeof(CdfRow) == CDF_ROW_BYTES);

template <class V> struct CdfArguments {
  KS_FIELDS(selection, CdfArguments)
  using Piece = Cdf<WARP, Masses<V>>;

  __device__ static u64 pieces_in(const Row<V>& row) { return ceil_div<u64>(row.length, CDF_PIECE); }

  // The whole warp calls.
  __device__ __forceinline__ void add_long_row(const Row<V>& row) const {
    u64 slot = 0, first = 0;
    if (lane_index() == 0) {
      slot = atomicAdd(&counters->long_rows, 1ull), first = atomicAdd(&counters->pieces, pieces_in(row));
      long_rows[slot] = {row.task, first, 0};
    }
    slot = __shfl_sync(ALL_LANES, slot, 0), first = __shfl_sync(ALL_LANES, first, 0);
    const u64 end = min(first + pieces_in(row), u64(piece_room));
    for (u64 piece = first + lane_index(); piece < end; piece += WARP) piece_owners[piece] = slot;
  }

  // Returns the piece with this number among all, given the masses of its row.
  __device__ __forceinline__ Piece piece_of(Masses<V> masses, u64 first_piece, u64 number) const {
    masses.first = (number - first_piece) * CDF_PIECE;
    return {masses, min(u64(CDF_PIECE), masses.row.length - masses.first), sums + number * CDF_WARP_CHUNKS};
  }

  // Warps call `visit(the row's entry, the row, the piece's number)`.
  template <class Visit> __device__ __forceinline__ void for_each_piece(Visit visit) const {
    pdl_wait();
    pdl_launch_dependents();
    const u64 end = min(counters->pieces, u64(piece_room));
#pragma unroll 1
    for (u64 number = uniform_warp() * gridDim.x + blockIdx.x; number < end; number += threads_in_grid() / WARP) {
      CdfRow& entry = long_rows[piece_owners[number]];
      visit(entry, Row<V>::load(job, entry.task), number);
    }
  }
};

// The grid's y axis shares out the draws.
template <class V>
__global__ void __launch_bounds__(CDF_THREADS) weighted_rows(const __grid_constant__ CdfArguments<V> call) {
  __shared__ u64 sums[CDF_THREADS / WARP][CDF_WARP_CHUNKS];
  pdl_launch_dependents();
  const i64 first = (i64(blockIdx.x) * (CDF_THREADS / WARP) + uniform_warp()) * call.warp_rows;
  if (first >= call.job.tasks) return;
  const u32 count = min(call.warp_rows, call.job.tasks - first);
  const Row<V> own = Row<V>::load(call.job, lane_index() < count ? first + lane_index() : call.job.tasks);
  const Share share = {blockIdx.y, gridDim.y};
  u32 longer = __ballot_sync(ALL_LANES, own.length > CDF_LANE_ROW);
  if (__popc(longer) < count) draw_by_lanes(own, count, share);
#pragma unroll 1
  for (; longer; longer &= longer - 1) {
    const Row<V> row = own.of_lane(__ffs(longer) - 1);
    if (row.length <= CDF_PIECE) draw_by_cdf<WARP>(row, share, sums[uniform_warp()]);
    else if (share.number == 0) call.add_long_row(row);
  }
}

template <class V>
__global__ void __launch_bounds__(CDF_THREADS) weigh_pieces(const __grid_constant__ CdfArguments<V> call) {
  call.for_each_piece([&](CdfRow& entry, const Row<V>& row, u64 number) {
    const auto piece = call.piece_of({row, 1.0}, entry.first_piece, number);
    const f64 largest = greatest_of<WARP>(piece.length, [&](u64 i) { return weight_at(row, piece.mass.first + i); });
    if (lane_index() == 0) raise_to(&entry.largest, bit_cast<u64>(largest));
  });
}

template <class V>
__global__ void __launch_bounds__(CDF_THREADS) sum_pieces(const __grid_constant__ CdfArguments<V> call) {
  __shared__ u64 sums[CDF_THREADS / WARP][CDF_WARP_CHUNKS];
  call.for_each_piece([&](const CdfRow& entry, const Row<V>& row, u64 number) {
    auto piece = call.piece_of({row, bit_cast<f64>(entry.largest)}, entry.first_piece, number);
    u64* const target = piece.sums;
    piece.sums = sums[uniform_warp()];
    piece.build();
    for (u32 i = lane_index(); i < piece.chunks; i += WARP) target[i] = piece.sums[i];
    if (lane_index() == 0) call.totals[number] = piece.total();
  });
}

// A block takes a long row, or a share of its draws. It sums the row itself if there was no room for the pieces.
template <class V>
__global__ void __launch_bounds__(CDF_THREADS) draw_from_pieces(const __grid_constant__ CdfArguments<V> call) {
  __shared__ u64 sums[CDF_BLOCK_CHUNKS];
  pdl_wait();
  const u64 count = call.counters->long_rows;
  if (count == 0) return;
  const u32 shares = min(ceil_div<u64>(call.job.width, CDF_THREADS), ceil_div<u64>(gridDim.x, count));
#pragma unroll 1
  for (u64 turn = blockIdx.x; turn < count * shares; turn += gridDim.x) {
    const CdfRow entry = call.long_rows[turn / shares];
    const Row<V> row = Row<V>::load(call.job, entry.task);
    const Share share = {u32(turn % shares), shares};
    if (entry.first_piece + call.pieces_in(row) > call.piece_room) {
      draw_by_cdf<CDF_THREADS>(row, share, sums);
      continue;
    }
    const Masses<V> masses = {row, bit_cast<f64>(entry.largest)};
    const auto total_of = [&](u64 piece) { return call.totals[entry.first_piece + piece]; };
    const Cdf<CDF_THREADS, decltype(total_of)> whole = {total_of, call.pieces_in(row), sums};
    whole.build();
    share.draw<CDF_THREADS>(row, whole.total(), [&](u64 point) {
      const auto piece = call.piece_of(masses, entry.first_piece, entry.first_piece + whole.find(point));
      return piece.mass.first + piece.find(point);
    });
  }
}

}  // namespace ks::selection
