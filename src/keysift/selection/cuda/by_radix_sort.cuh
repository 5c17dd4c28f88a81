// The passes of the shared radix sort, for rows with very many winners.
//
// Scores travel as their own bits, so the last pass writes the results. The first reads the winners that were
// spilled, or where k is much of a row, the row itself.
#pragma once
#include "cuda/include/radix_sort.cuh"
#include "selection/cuda/rows.cuh"

namespace ks::selection {

template <class V> struct WinnersPass {
  using Score = typename V::Score;
  using Position = PositionOf<V>;
  KS_FIELDS(selection, WinnersPass)

  struct Tile {
    using Word = KeyOf<V>;
    static constexpr void *payloads = nullptr, *new_payloads = nullptr;
    static constexpr int bits = RADIX_SORT_BITS;
    const WinnersPass& pass;
    Row<V> row;
    Position length;
    u64 start;  // The row's entries in the pass's arrays begin here.
    const Score* scores;
    const Position* origin;

    __device__ __forceinline__ Position number() const { return blockIdx.x % u32(pass.tiles); }
    __device__ __forceinline__ u64 my_digit() const { return u64(row.task) * RADIX_SORT_DIGITS + threadIdx.x; }
    __device__ __forceinline__ Position& count() const { return pass.counts[my_digit() * pass.tiles + number()]; }
    __device__ __forceinline__ Position total() const { return pass.totals[my_digit()]; }
    __device__ __forceinline__ Word key(Position i) const { return scores[i]; }
    __device__ __forceinline__ u32 digit(Word score) const { return u8(key_of<V>(score) >> u32(pass.shift)); }

    __device__ __forceinline__ void put_key(Position rank, Word score) const {
      if (pass.new_scores) pass.new_scores[start + rank] = score;
      else if (rank < row.k) static_cast<Score*>(row.job.values)[row.slot(rank)] = score;
    }

    __device__ __forceinline__ void put_origin(Position rank, Position i) const {
      if (pass.new_scores) pass.new_positions[start + rank] = i;
      else if (rank < row.k) static_cast<typename V::Index*>(row.job.indices)[row.slot(rank)] = row.index(i);
    }
  };

  __device__ __forceinline__ Tile tile() const {
    const Row<V> row = Row<V>::load(job, blockIdx.x / u32(tiles));
    const u64 start = row.task * width;
    return {*this, row, spilled ? Position(spilled[row.task]) : row.length, start,
            scores ? scores + start : row.address(0), scores ? positions + start : nullptr};
  }
};

// Pads the rows that are sorted whole. Each has `tiles` blocks.
template <class V> __global__ void pad_rows(const __grid_constant__ WinnersPass<V> pass) {
  const auto tile = pass.tile();
  tile.row.pad(tile.row.k + tile.number() * blockDim.x + threadIdx.x, pass.tiles * blockDim.x);
}

}  // namespace ks::selection
