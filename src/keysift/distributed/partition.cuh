// Groups keys by the rank that owns them. The hash is fixed, the same as in cpu.py, and apart from any table's.
#pragma once
#include "runtime/collective.cuh"

template <class Word> struct Keys {
  const Word* words;
  const i64* count;  // Of the keys to group; null for all.
  i64 length, width, ranks;

  __device__ int owner(i64 key) const {
    u64 mixed = 0x243f6a8885a308d3ull;
    for (i64 word = key * width; word < (key + 1) * width; ++word) {
      mixed ^= words[word];
      for (int round = 0; round < 2; ++round) mixed = (mixed ^ mixed >> 32) * 0xd1342543de82ef95ull;
    }
    return __umul64hi(mixed, ranks);
  }
};

// A block's keys: each one's owner (-1 past the end) and its number among the block's keys of that owner.
template <int ITEMS> struct Tile {
  int owners[ITEMS];
  u32 numbers[ITEMS];

  __device__ static i64 key(int item) { return (i64(blockIdx.x) * ITEMS + item) * blockDim.x + threadIdx.x; }

  // Leaves the block's count for each owner in `tally`. Lanes with the same owner share one atomic.
  template <class Word> __device__ Tile(Keys<Word> keys, u32* tally) {
    for (int rank = threadIdx.x; rank < keys.ranks; rank += blockDim.x) tally[rank] = 0;
    i64 count = keys.count ? *keys.count : keys.length;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) owners[item] = key(item) < count ? keys.owner(key(item)) : -1;
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      u32 peers = __match_any_sync(ALL_LANES, owners[item]), first = 0;
      int leader = __ffs(peers) - 1;
      if (lane_index() == leader && owners[item] >= 0) first = atomicAdd(tally + owners[item], u32(__popc(peers)));
      numbers[item] = __shfl_sync(ALL_LANES, first, leader) + __popc(peers & lanes_below());
    }
    __syncthreads();
  }
};

template <class Word, int ITEMS> __global__ void count_owners(Keys<Word> keys, u64* counts) {
  u32* tally = dynamic_shared<u32>();
  Tile<ITEMS> tile(keys, tally);
  for (int rank = threadIdx.x; rank < keys.ranks; rank += blockDim.x)
    if (tally[rank]) atomicAdd(counts + rank, u64(tally[rank]));
}

// Each block claims a range of each owner's group from that owner's cursor, so no two keys get the same position.
template <class Word, int ITEMS>
__global__ void group_keys(Keys<Word> keys, const u64* counts, u64* cursors, Word* grouped, i64* positions) {
  __shared__ u64 scratch[WARP];
  u64* starts = dynamic_shared<u64>();
  u32* tally = reinterpret_cast<u32*>(starts + keys.ranks);
  Tile<ITEMS> tile(keys, tally);
  u64 passed = 0;
  for (int first = 0; first < keys.ranks; first += blockDim.x) {
    int rank = first + threadIdx.x;
    Scanned<u64> groups = block_scan(rank < keys.ranks ? counts[rank] : 0, scratch);
    if (rank < keys.ranks && tally[rank])
      starts[rank] = passed + groups.before + atomicAdd(cursors + rank, u64(tally[rank]));
    passed += groups.total;
    __syncthreads();
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (tile.owners[item] < 0) continue;
    i64 key = tile.key(item), position = positions[key] = starts[tile.owners[item]] + tile.numbers[item];
    for (i64 word = 0; word < keys.width; ++word)
      grouped[position * keys.width + word] = keys.words[key * keys.width + word];
  }
}
