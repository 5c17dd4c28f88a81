// Rows with no top-k, or a large one. Nothing is sorted: a token is drawn from a pool of the best, in order of index,
// and accepted if the tokens that outrank it leave the nucleus unfilled.
#pragma once
#include "sampling/cuts.cuh"

// After this many rejections, the pool shrinks to the tokens that outrank all the rejected ones.
constexpr int ATTEMPTS_PER_POOL = 4;

// The mass of a prefix. It is quick where that is short.
template <class T, class Scale>
__device__ __forceinline__ u64 mass_of(Team& team, const Summary<T>& summary, const Scale& scale, Rank cut) {
  Prefix prefix(cut);
  u64 mass = 0;
  summary.visit(prefix.value, [&](auto values, int first) {
    WeightSum sum;
#pragma unroll
    for (f32 value : values.at) sum.add(scale.share(prefix.admit(value, first++)));
    mass += sum.total();
  });
  return team.sum(mass);
}

// A prefix of the ranking to draw from. The row is split into one stretch for each warp of the team, and in every
// block, thread i knows the mass in and before stretch i.
template <class T, class Scale> struct Pool {
  const Row<T>& row;
  Scale scale;
  Rank cut;
  int stretch;  // In vectors.
  u64 before, within, total;

  __device__ __forceinline__ Pool(Team& team, const Row<T>& row, const Scale& scale, Rank cut, Noticeboard& board)
      : row(row), scale(scale), cut(cut), stretch(team.divide(ceil_div(row.vectors, WARPS))) {
    u64 mass = weigh_stretch(team.warp());
    if (int loose = row.loose_index(team); loose < row.length) mass += weigh_token(loose);
    const u64* masses = team.exchange(warp_sum(mass));
    within = threadIdx.x < team.warps() ? masses[threadIdx.x] : 0;
    auto scanned = block_scan(within, board.scan);
    before = scanned.before;
    total = scanned.total;
  }

  // The token that covers a point of the cumulative mass. Each block narrows the range down for itself.
  __device__ __forceinline__ Rank token_at(u64 point, const Team& team, Noticeboard& board) const {
    if (point - before < within) {
      board.words[0] = threadIdx.x;
      board.words[1] = point - before;
    }
    __syncthreads();
    int number = int(board.words[0]);
    int start = number ? row.first_index(min(number * stretch, row.vectors)) : 0;
    int end = number + 1 < team.warps() ? row.first_index(min((number + 1) * stretch, row.vectors)) : row.length;
    point = board.words[1];
#pragma unroll 1
    while (end - start > 2 * THREADS) narrow(start, end, point, board);
    int index = start + 2 * threadIdx.x;
    f32 values[2] = {row.token(min(index, end - 1)), row.token(min(index + 1, end - 1))};
    Prefix prefix(cut);
    u64 first = index < end ? weight_of(scale, prefix.admit(values[0], index)) : 0;
    u64 both = first + (index + 1 < end ? weight_of(scale, prefix.admit(values[1], index + 1)) : 0);
    point -= block_scan(both, board.scan).before;
    if (point < both) board.words[3] = point < first ? rank_of(values[0], index) : rank_of(values[1], index + 1);
    __syncthreads();
    return board.words[3];
  }

 private:
  __device__ u64 weigh_token(int index) const { return weight_of(scale, Prefix(cut).admit(row.token(index), index)); }

  __device__ __forceinline__ u64 weigh_stretch(int number) const {
    constexpr int COUNT = 4;
    int end = min((number + 1) * stretch, row.vectors);
    bool is_whole = cut == cut_at(Scale::LOWEST);
    Prefix prefix(cut);
    u64 mass = 0;
#pragma unroll 1
    for (int start = number * stretch + lane_index(); start < end; start += COUNT * WARP) {
      uint4 bits[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) bits[i] = row.vector(start + i * WARP);
      WeightSum sum;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        if (start + i * WARP >= end) break;
        auto values = Row<T>::unpack(bits[i]);
        if (!is_whole) {
          if (!(Row<T>::largest(bits[i]) >= prefix.value)) continue;
          int index = row.first_index(start + i * WARP);
#pragma unroll
          for (f32& value : values.at) value = prefix.admit(value, index++);
        }
#pragma unroll
        for (f32 value : values.at) sum.add(scale.share(value));
      }
      mass += sum.total();
    }
    return mass;
  }

  // Each warp weighs a part of the range, and the part that covers the point becomes the range.
  __device__ __forceinline__ void narrow(int& start, int& end, u64& point, Noticeboard& board) const {
    constexpr int COUNT = 4;
    int part = ceil_div(end - start, WARPS), last = min(start + (warp_index() + 1) * part, end) - 1;
    Prefix prefix(cut);
    u64 mass = 0;
#pragma unroll 1
    for (int first = start + warp_index() * part + lane_index(); first <= last; first += COUNT * WARP) {
      WeightSum sum;
#pragma unroll
      for (int index = first, i = 0; i < COUNT; ++i, index += WARP) {
        f32 value = prefix.admit(row.token(min(index, last)), index);
        sum.add(scale.share(index <= last ? value : -infinity()));
      }
      mass += sum.total();
    }
    mass = warp_sum(mass);
    if (lane_index() == 0) board.scan[warp_index()] = mass;
    __syncthreads();
    mass = lane_index() < WARPS ? board.scan[lane_index()] : 0;
    u64 through = warp_inclusive_sum(mass);
    int chosen = __popc(__ballot_sync(ALL_LANES, through <= point));
    point -= __shfl_sync(ALL_LANES, through - mass, chosen);
    start += chosen * part;
    end = min(start + part, end);
    __syncthreads();
  }
};

// Draws from what top-p leaves of the prefix `top_k`, within the prefix `least`. Every pool holds all kept tokens,
// so an accepted one is drawn in proportion to its weight; pools shrink, and the first token is always accepted.
template <class T, class Scale, class Random>
__device__ __forceinline__ Rank draw_by_rejection(
    Team& team, const Summary<T>& summary, const Scale& scale, Rank top_k, f32 top_p, Rank least, Random random,
    Noticeboard& board) {
  u64 needed = 0;
  Rank cut = top_p < 1.0f ? top_k : max(top_k, least);
  for (u32 attempt = 0;;) {
    Pool<T, Scale> pool(team, summary.row, scale, cut, board);
    if (top_p < 1.0f && !needed) needed = mass_needed(top_p, pool.total);
    cut = max(cut, least);
    if (cut != pool.cut) continue;
    do {
      Rank token = pool.token_at(__umul64hi(random(attempt), pool.total), team, board);
      if (token < cut) continue;
      if (!needed || mass_of(team, summary, scale, token + 1) < needed) return token;
      cut = token + 1;
    } while (++attempt % ATTEMPTS_PER_POOL);
  }
}
