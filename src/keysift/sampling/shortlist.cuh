// Rows with a small top-k: their few candidates are gathered, sorted and filtered in one block's shared memory.
#pragma once
#include "sampling/cuts.cuh"

constexpr int SHORTLIST = 2 * THREADS;  // The largest such k.
constexpr int CANDIDATES = 3 * SHORTLIST;

// Lists the tokens of a prefix in the first block, in any order, and returns their number. If that is over `room`,
// the list is useless. `count` must start as zero.
template <class T>
__device__ __forceinline__ int gather(Team& team, const Summary<T>& summary, Rank cut, int room, Rank* list, u32& count) {
  Prefix prefix(cut);
  summary.visit(prefix.value, [&](const auto& values, int first) {
    u32 held = 0;
#pragma unroll
    for (int j = 0; j < width_of(values); ++j) held |= prefix.holds(values.at[j], first + j) ? 1u << j : 0;
    if (!held) return;
    u32 at = atomicAdd(&count, u32(__popc(held)));
    if (at + __popc(held) > room) return;
    for (; held; held &= held - 1) {
      int next = __ffs(held) - 1;
      f32 value = values.at[0];
#pragma unroll
      for (int j = 1; j < width_of(values); ++j) value = j == next ? values.at[j] : value;
      list[at++] = rank_of(value, first + next);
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
    int bin = bin_of(rank), start = bin ? cursors[bin - 1] : 0, end = cursors[bin], place = start;
    if (start >= k) break;
#pragma unroll 4
    for (int other = start; other < end; ++other) place += binned[other] > rank;
    list[place] = rank;
  }
  __syncthreads();
}

struct Kept {
  Rank cut;
  u64 mass;
};

// The sorted top-k of a row, two tokens to a thread, with the mass that precedes each.
struct Shortlist {
  Rank ranks[3];  // The third is the next thread's first. Zero past the end.
  u64 before[3];
  u64 total;

  template <class Scale> __device__ Shortlist(const Rank* sorted, int count, const Scale& scale, Noticeboard& board) {
#pragma unroll
    for (int i = 0; i < 3; ++i) ranks[i] = 2 * threadIdx.x + i < count ? sorted[2 * threadIdx.x + i] : 0;
    u64 first = ranks[0] ? weight_of(scale, finite(value_of(ranks[0]))) : 0;
    u64 second = ranks[1] ? weight_of(scale, finite(value_of(ranks[1]))) : 0;
    auto scanned = block_scan(first + second, board.scan);
    before[0] = scanned.before;
    before[1] = before[0] + first;
    before[2] = before[1] + second;
    total = scanned.total;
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
    __syncthreads();
    return {board.words[0], board.words[1]};
  }

  // The token that covers a point of the cumulative mass, in the one thread that has it; zero in the others.
  __device__ Rank token_at(u64 point) const {
    if (point < before[0] || point >= before[2]) return 0;
    return point < before[1] ? ranks[0] : ranks[1];
  }
};
