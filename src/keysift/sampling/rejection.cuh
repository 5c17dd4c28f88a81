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

// A prefix of the ranking to draw from. The team's warps take turns to weigh stretches of the row, and in every block,
// thread i then holds the mass of stretch i.
template <class T, class Scale> struct Pool {
  static constexpr int LOADS = 4;

  const Row<T>& row;
  Scale scale;
  Rank cut;
  int stretch, stretches;  // The vectors in each, and their number.
  Line masses;

  __device__ __forceinline__ Pool(Team& team, const Row<T>& row, const Scale& scale, Rank cut, Noticeboard& board)
      : row(row), scale(scale), cut(cut),
        stretch((u32(max(row.vectors - 1, 0)) / (INBOX * LOADS * WARP) + 1) * LOADS * WARP),
        stretches(max(1, ceil_div(row.vectors, stretch))), masses(weigh(team), board) {}

  __device__ u64 total() const { return masses.total; }

  // The token that covers a point of the cumulative mass. Each block finds it for itself.
  __device__ __forceinline__ Rank token_at(u64 point, Noticeboard& board) const {
    if (u64 offset = masses.offset_of(point); offset < masses.own) {
      board.words[0] = threadIdx.x ? row.first_index(threadIdx.x * stretch) : 0;
      board.words[1] = offset;
    }
    __syncthreads();
    point = board.words[1];
    Prefix prefix(cut);
#pragma unroll 1
    for (int index = int(board.words[0]) + 2 * threadIdx.x;; index += 2 * THREADS) {
      int last = row.length - 1;  // Past the end it is weighed again, but the point lies before that.
      f32 values[2] = {row.token(min(index, last)), row.token(min(index + 1, last))};
      u64 first = weight_of(scale, prefix.admit(values[0], index));
      Line line(first + weight_of(scale, prefix.admit(values[1], index + 1)), board);
      if (u64 offset = line.offset_of(point); offset < line.own) {
        board.words[3] = offset < first ? rank_of(values[0], index) : rank_of(values[1], index + 1);
      }
      __syncthreads();
      if (point < line.total) return board.words[3];
      point -= line.total;
    }
  }

 private:
  // It runs backwards, so that it starts with what the survey left in the cache.
  __device__ __forceinline__ u64 weigh(Team& team) const {
    int posts = team.divide(ceil_div(stretches, WARPS)) * team.warps();
#pragma unroll 1
    for (int number = posts - team.warps() + team.warp(); number >= 0; number -= team.warps()) {
      u64 mass = weigh_vectors(number * stretch, min((number + 1) * stretch, row.vectors));
      if (number == 0 || number == stretches - 1) {
        int loose = row.loose_index(number == 0, number == stretches - 1);
        if (loose < row.length) mass += weight_of(scale, Prefix(cut).admit(row.token(loose), loose));
      }
      team.post(number, warp_sum(mass));
    }
    const u64* words = team.receive(posts);
    return threadIdx.x < stretches ? words[threadIdx.x] : 0;
  }

  __device__ __forceinline__ u64 weigh_vectors(int begin, int end) const {
    bool is_whole = cut == cut_at(Scale::LOWEST);
    Prefix prefix(cut);
    u64 mass = 0;
#pragma unroll 1
    for (int start = begin + lane_index(); start < end; start += LOADS * WARP) {
      uint4 bits[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) bits[i] = row.vector(start + i * WARP);
      WeightSum sum;
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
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
    if (top_p < 1.0f && !needed) needed = mass_needed(top_p, pool.total());
    cut = max(cut, least);
    if (cut != pool.cut) continue;
    do {
      Rank token = pool.token_at(__umul64hi(random(attempt), pool.total()), board);
      if (token < cut) continue;
      // A token that outweighs all that top-p drops needs no second look.
      if (!needed || pool.total() - weight_of(scale, value_of(token)) < needed) return token;
      if (mass_of(team, summary, scale, token + 1) < needed) return token;
      cut = token + 1;
    } while (++attempt % ATTEMPTS_PER_POOL);
  }
}
