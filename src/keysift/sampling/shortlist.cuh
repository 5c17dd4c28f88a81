// Rows with a small top-k: their few candidates are gathered, sorted and filtered in one block's shared memory.
#pragma once
#include "sampling/cuts.cuh"

constexpr int SHORTLIST = 2 * THREADS;  // The largest such k.
constexpr int CANDIDATES = 3 * SHORTLIST;

// Lists the tokens of a prefix in the first block, in any order, and returns their number. If that is over `room`,
// the list is useless. `count` must start as zero.
template <class T>
__device__ __forceinline__ int gather(
    Team& team, const Summary<T>& summary, Rank cut, int room, Rank* list, u32& count) {
  f32 least = value_of(cut);
  summary.visit(least, [&](const auto& values, int first) {
    u32 reached = 0;
#pragma unroll
    for (int j = 0; j < width_of(values); ++j) {
      if (values.at[j] >= least) reached |= 1u << j;
    }
    while (reached) {
      int next = 31 - __clz(reached);
      reached ^= 1u << next;
      f32 value = values.at[0];
#pragma unroll
      for (int j = 1; j < width_of(values); ++j) value = j == next ? values.at[j] : value;
      Rank rank = rank_of(value, first + next);
      if (rank < cut) continue;
      if (u32 at = atomicAdd(&count, 1u); at < room) list[at] = rank;
      else least = infinity();  // The list is useless already.
    }
  });
  __syncthreads();
  int own = count;
  const u64* counts = team.exchange(own);
  int of_lane = lane_index() < team.size ? int(counts[lane_index() * WARPS]) : 0;
  int total = warp_reduce(of_lane, Plus());
  if (total <= room) team.collect(list, warp_reduce(lane_index() < team.rank ? of_lane : 0, Plus()), own, total);
  return total;
}

// How many of a list's tokens from `start` to `end` outrank one. It reads pairs, `step` tokens apart.
__device__ __forceinline__ int count_better(const Rank* list, int start, int end, int step, Rank rank) {
  int better = 0;
#pragma unroll 4
  for (int at = start; at + 1 < end; at += step) {
    auto pair = *reinterpret_cast<const Pack<Rank, 2>*>(list + at);
    better += int((rank - pair.at[0]) >> 63) + int((rank - pair.at[1]) >> 63);
  }
  return better + (start < end && end % 2 && (end - 1 - start) % step == 0 && list[end - 1] > rank);
}

// Sorts a list of at most FEW tokens: four threads count the better ones for each.
constexpr int FEW = 160;
__device__ __forceinline__ void sort_few(const Rank* list, int count, Rank* sorted) {
#pragma unroll 1
  for (int first = warp_index() * WARP / 4; first < count; first += THREADS / 4) {
    int at = first + lane_index() / 4;
    Rank rank = list[min(at, count - 1)];
    int place = count_better(list, lane_index() % 4 * 2, count, 8, rank);
    place += __shfl_xor_sync(ALL_LANES, place, 1);
    place += __shfl_xor_sync(ALL_LANES, place, 2);
    if (at < count && lane_index() % 4 == 0) sorted[place] = rank;
  }
  __syncthreads();
}

// Puts the best `k` of a list first, in order: a counting sort into bins that span the values down to `least`, after
// which each token counts the better ones in its bin. `cursors` must start as zeros.
template <class Scale>
__device__ __forceinline__ void sort_best(
    Rank* list, int count, int k, const Scale& scale, f32 least, Rank* binned, u32* cursors, Noticeboard& board) {
  f32 bins_per_distance = (BINS - 1) / scale.distance(least);
  auto bin_of = [&](Rank rank) {
    return int(fminf(fmaxf(scale.distance(value_of(rank)) * bins_per_distance, 0.0f), BINS - 1));
  };
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += THREADS) atomicAdd(cursors + bin_of(list[at]), 1u);
  __syncthreads();
  auto& pair = reinterpret_cast<Pack<u32, 2>*>(cursors)[threadIdx.x];
  auto sizes = pair;
  u32 before = block_scan(sizes.at[0] + sizes.at[1], reinterpret_cast<u32*>(board.scan)).before;
  pair = {{before, before + sizes.at[0]}};
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += THREADS) binned[atomicAdd(cursors + bin_of(list[at]), 1u)] = list[at];
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += THREADS) {
    Rank rank = binned[at];
    int bin = bin_of(rank), start = bin ? cursors[bin - 1] : 0;
    if (start >= k) break;
    start &= ~1;  // All before the bin are better.
    list[start + count_better(binned, start, cursors[bin], 2, rank)] = rank;
  }
  __syncthreads();
}

struct Kept {
  Rank cut;
  u64 mass;
};

// The sorted top-k of a row, two tokens to a thread, with the mass that precedes each. If they fit in the first warp,
// the others stay out.
struct Shortlist {
  bool is_one_warp;
  Rank ranks[3];  // The third is the next thread's first. Zero past the end.
  u64 before[3];
  u64 total;

  __device__ static bool takes_part(int count) { return count > 2 * WARP || warp_index() == 0; }

  template <class Scale>
  __device__ Shortlist(const Rank* sorted, int count, const Scale& scale, Noticeboard& board)
      : is_one_warp(count <= 2 * WARP) {
#pragma unroll
    for (int i = 0; i < 3; ++i) ranks[i] = 2 * threadIdx.x + i < count ? sorted[2 * threadIdx.x + i] : 0;
    u64 first = ranks[0] ? weight_of(scale, value_of(ranks[0])) : 0;
    u64 second = ranks[1] ? weight_of(scale, value_of(ranks[1])) : 0;
    before[2] = warp_inclusive_sum(first + second);
    total = __shfl_sync(ALL_LANES, before[2], WARP - 1);
    if (!is_one_warp) {
      if (lane_index() == 0) board.scan[warp_index()] = total;
      __syncthreads();
      u64 of_lane = lane_index() < WARPS ? board.scan[lane_index()] : 0;
      before[2] += warp_sum(lane_index() < warp_index() ? of_lane : 0);
      total = warp_sum(of_lane);
    }
    before[1] = before[2] - second;
    before[0] = before[1] - first;
  }

  // Applies top-p and the cut of min-p. What they keep is a prefix and never empty, so exactly one token ends it.
  __device__ Kept filter(f32 top_p, Rank least, Noticeboard& board) const {
    u64 needed = top_p < 1.0f ? mass_needed(top_p, total) : total + 1;
    auto is_kept = [&](int i) { return ranks[i] >= least && before[i] < needed; };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!is_kept(i) || is_kept(i + 1)) continue;
      board.words[0] = ranks[i];
      board.words[1] = before[i + 1];
    }
    if (is_one_warp) __syncwarp();
    else __syncthreads();
    return {board.words[0], board.words[1]};
  }

  // The token that covers a point of the cumulative mass, in the one thread that has it; zero in the others.
  __device__ Rank token_at(u64 point) const {
    if (point < before[0] || point >= before[2]) return 0;
    return point < before[1] ? ranks[0] : ranks[1];
  }
};
