// Rows with no top-k, or a large one. Nothing is sorted: a token is drawn from a pool of the best, in order of index,
// and accepted if the tokens that outrank it leave the nucleus unfilled.
#pragma once
#include "sampling/cuts.cuh"

// After this many rejections, the pool shrinks to the tokens that outrank all the rejected ones.
constexpr int ATTEMPTS_PER_POOL = 4;

template <int WIDTH, class Scale>
__device__ __forceinline__ void add_held(
    WeightSum& sum, const Pack<f32, WIDTH>& values, int first, const Scale& scale, const Prefix& prefix) {
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) sum.add(prefix.holds(values.at[j], first + j) ? scale.share(values.at[j]) : 0.0f);
}

// The mass of a prefix. It is quick where that is short.
template <class T, class Scale>
__device__ __forceinline__ u64 mass_of(Team& team, const Summary<T>& summary, const Scale& scale, Rank cut) {
  Prefix prefix(cut);
  u64 mass = 0;
  summary.visit(prefix.value, [&](const auto& values, int first) {
    WeightSum sum;
    add_held(sum, values, first, scale, prefix);
    mass += sum.total();
  });
  return team.sum(mass);
}

// A prefix of the ranking to draw from. The row is split into one stretch for each warp of the team, and in every
// block, thread i knows the mass in and before stretch i.
template <class T, class Scale> struct Pool {
  static constexpr int WIDTH = Row<T>::WIDTH;

  Rank cut;
  int stretch;  // In vectors.
  u64 before, within, total;

  __device__ __forceinline__ Pool(Team& team, const Row<T>& row, const Scale& scale, Rank cut, Noticeboard& board)
      : cut(cut), stretch(team.divide(ceil_div(row.vectors, WARPS))) {
    u64 mass;
    if (cut == cut_at(Scale::LOWEST)) {
      mass = weigh_stretch(row, team.warp(), [&](WeightSum& sum, const auto& values, int) {
#pragma unroll
        for (f32 value : values.at) sum.add(scale.share(value));
      });
    } else {
      Prefix prefix(cut);
      mass = weigh_stretch(row, team.warp(), [&](WeightSum& sum, const auto& values, int first) {
        add_held(sum, values, first, scale, prefix);
      });
    }
    const u64* masses = team.exchange(warp_reduce(mass, Plus()));
    within = threadIdx.x < team.warps() ? masses[threadIdx.x] : 0;
    auto scanned = block_scan(within, board.scan);
    before = scanned.before;
    total = scanned.total;
  }

  // The token that covers a point of the cumulative mass. Each block finds it for itself.
  __device__ __forceinline__ Rank token_at(u64 point, const Row<T>& row, const Scale& scale, Noticeboard& board) const {
    if (point - before < within) {
      board.words[0] = threadIdx.x;
      board.words[1] = point - before;
    }
    __syncthreads();
    int each = ceil_div(stretch, THREADS), origin = int(board.words[0]) * stretch;
    int start = origin + threadIdx.x * each, end = min(start + each, min(origin + stretch, row.vectors));
    point = board.words[1];
    Prefix prefix(cut);
    u64 mass = 0;
    auto walk = [&](auto use) {
#pragma unroll 1
      for (int vector = start; vector < end; ++vector) {
        row.template read<1>(end, [&](int) { return vector; }, [&](int, uint4 bits, int first) { use(Row<T>::unpack(bits), first); });
      }
    };
    walk([&](const auto& values, int first) {
      WeightSum sum;
      add_held(sum, values, first, scale, prefix);
      mass += sum.total();
    });
    point -= block_scan(mass, board.scan).before;
    if (point < mass) {
      walk([&](const auto& values, int first) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          u64 weight = prefix.holds(values.at[j], first + j) ? weight_of(scale, values.at[j]) : 0;
          if (point < weight) board.words[3] = rank_of(values.at[j], first + j);
          point -= weight;  // It wraps past the token, and stays above every weight.
        }
      });
    }
    __syncthreads();
    return board.words[3];
  }

 private:
  template <class Add> __device__ __forceinline__ u64 weigh_stretch(const Row<T>& row, int number, Add add) const {
    constexpr int COUNT = 4;
    int end = min((number + 1) * stretch, row.vectors);
    u64 mass = 0;
#pragma unroll 1
    for (int start = number * stretch + lane_index(); start < end; start += COUNT * WARP) {
      WeightSum sum;
      row.template read<COUNT>(
          end, [&](int i) { return start + i * WARP; },
          [&](int, uint4 bits, int first) { add(sum, Row<T>::unpack(bits), first); });
      mass += sum.total();
    }
    return mass;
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
      Rank token = pool.token_at(__umul64hi(random(attempt), pool.total), summary.row, scale, board);
      if (token < cut) continue;
      if (!needed || mass_of(team, summary, scale, token + 1) < needed) return token;
      cut = token + 1;
    } while (++attempt % ATTEMPTS_PER_POOL);
  }
}
