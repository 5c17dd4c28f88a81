// Groups the distinct keys of a batch by the rank that owns them: `elect`, `count_owners`, `group_keys`, `follow`.
// The owner's hash is fixed, the same as in cpu.py, and apart from any table's.
#pragma once
#include "cuda/include/collective.cuh"

template <class W, int WIDTH> struct Keys {
  using Word = W;
  const Word* words;

  __device__ u64 hash(i64 key, u64 mixed) const {
#pragma unroll 4
    for (int k = 0; k < WIDTH; ++k) {
      mixed ^= words[key * WIDTH + k];
      for (int round = 0; round < 2; ++round) mixed = (mixed ^ mixed >> 32) * 0xd1342543de82ef95ull;
    }
    return mixed;
  }

  __device__ bool same(i64 a, i64 b) const {
    for (int k = 0; k < WIDTH; ++k)
      if (words[a * WIDTH + k] != words[b * WIDTH + k]) return false;
    return true;
  }

  __device__ void copy(i64 key, Word* target, i64 row) const {
    for (int k = 0; k < WIDTH; ++k) target[row * WIDTH + k] = words[key * WIDTH + k];
  }
};

// One occurrence of each key leads. Until the end, `positions` holds a leader's owner and then its place in the groups;
// -1 for a masked key; and for the others, -2 less their leader's number.
template <class Position> struct Batch {
  Position* positions;
  i64 length, ranks;
};

// `seen` starts as zeros, and is small so that much of it stays in the cache. An entry is a leader's number plus one,
// under as many bits of its hash as fit. It never changes once set, so equal keys all stop at the same one.
template <class K, class Position>
__global__ void elect(Batch<Position> batch, K keys, const u8* mask, u32* seen, i64 entries, u64 seed) {
  i64 key = thread_in_grid(), result = -1;
  if (key >= batch.length) return;
  if (!mask || mask[key]) {
    u64 hash = keys.hash(key, seed);
    u32 number_bits = ~0u >> __clz(u32(batch.length)), mine = (u32(hash) & ~number_bits) | u32(key + 1), other;
    for (i64 entry = __umul64hi(hash, entries);; entry = entry + 1 == entries ? 0 : entry + 1) {
      other = __ldcg(seen + entry);
      if (!other) other = atomicCAS(seen + entry, 0u, mine);
      if (!other || ((other ^ mine) <= number_bits && keys.same(key, (other & number_bits) - 1))) break;
    }
    result = other ? -1 - i64(other & number_bits) : __umul64hi(keys.hash(key, 0x243f6a8885a308d3ull), batch.ranks);
  }
  batch.positions[key] = result;
}

// A block's keys: each leader's owner (else -1) and its number among the block's leaders of that owner.
template <int ITEMS> struct Tile {
  int owners[ITEMS];
  u32 numbers[ITEMS];

  __device__ static i64 key(int item) { return (i64(blockIdx.x) * ITEMS + item) * blockDim.x + threadIdx.x; }

  // Leaves the block's count for each owner in `tally`. Lanes with the same owner share one atomic.
  template <class Position> __device__ Tile(Batch<Position> batch, u32* tally) {
    for (int rank = threadIdx.x; rank < batch.ranks; rank += blockDim.x) tally[rank] = 0;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      owners[item] = key(item) < batch.length ? max(batch.positions[key(item)], Position(-1)) : -1;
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

template <class Position, int ITEMS> __global__ void count_owners(Batch<Position> batch, u64* counts) {
  u32* tally = dynamic_shared<u32>();
  Tile<ITEMS> tile(batch, tally);
  for (int rank = threadIdx.x; rank < batch.ranks; rank += blockDim.x)
    if (tally[rank]) atomicAdd(counts + rank, u64(tally[rank]));
}

// Each block claims a range of each owner's group from that owner's cursor, so no two keys get the same position.
template <class K, class Position, int ITEMS>
__global__ void group_keys(Batch<Position> batch, K keys, const u64* counts, u64* cursors, typename K::Word* grouped) {
  __shared__ u64 scratch[WARP];
  u64* starts = dynamic_shared<u64>();
  u32* tally = reinterpret_cast<u32*>(starts + batch.ranks);
  Tile<ITEMS> tile(batch, tally);
  u64 passed = 0;
  for (int first = 0; first < batch.ranks; first += blockDim.x) {
    int rank = first + threadIdx.x;
    Scanned<u64> groups = block_scan(rank < batch.ranks ? counts[rank] : 0, scratch);
    if (rank < batch.ranks && tally[rank])
      starts[rank] = passed + groups.before + atomicAdd(cursors + rank, u64(tally[rank]));
    passed += groups.total;
    __syncthreads();
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (tile.owners[item] < 0) continue;
    i64 position = batch.positions[tile.key(item)] = starts[tile.owners[item]] + tile.numbers[item];
    keys.copy(tile.key(item), grouped, position);
  }
}

// Reads only leaders' positions, and writes only the others'.
template <class Position> __global__ void follow(Batch<Position> batch) {
  for (i64 key = thread_in_grid(); key < batch.length; key += threads_in_grid())
    if (Position entry = batch.positions[key]; entry < -1) batch.positions[key] = batch.positions[-2 - i64(entry)];
}
