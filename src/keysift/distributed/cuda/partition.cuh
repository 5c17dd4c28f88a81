// Hash partitioning with deduplication: groups the distinct keys of a batch by the rank that owns them, in the kernels
// `elect`, `count_owners`, `group_keys` and `follow`. The owner's hash is fixed, the same as on the CPU, and
// independent of any table's.
#pragma once
#include "cuda/include/collective.cuh"
#include "distributed/cuda/arguments.py.cuh"
#include "distributed/ops.py.cuh"
#include "distributed/tuning.py.cuh"

namespace ks::distributed {

template <class W, int WIDTH> struct Keys {
  using Word = W;
  const Word* words;

  __device__ u64 hash(i64 key, u64 mixed) const {
#pragma unroll 4
    for (int k = 0; k < WIDTH; ++k) {
      mixed ^= words[key * WIDTH + k];
      for (int round = 0; round < 2; ++round) mixed = (mixed ^ mixed >> 32) * MULTIPLIER;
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
// -1 for a masked key; and for the others, -2 less their leader's index.
template <class K, class Position> struct PartitionArguments { KS_FIELDS(distributed, PartitionArguments) };
static_assert(SHARED_BYTES_PER_RANK == sizeof(u64) + sizeof(u32), "`group_keys` keeps a start and a tally");

// `seen` starts as zeros, and is small so that much of it stays in the cache. An entry is a leader's index plus one,
// under as many bits of its hash as fit. It never changes once set, so equal keys all stop at the same one.
template <class K, class Position> __global__ void elect(const PartitionArguments<K, Position> batch) {
  const K keys = batch.keys;
  const i64 entries = batch.seen_entries;
  i64 key = thread_in_grid(), result = -1;
  if (key >= batch.length) return;
  if (!batch.mask || batch.mask[key]) {
    u64 hash = keys.hash(key, batch.seed);
    u32 index_bits = ~0u >> __clz(u32(batch.length)), mine = (u32(hash) & ~index_bits) | u32(key + 1), other;
    for (i64 entry = __umul64hi(hash, entries);; entry = entry + 1 == entries ? 0 : entry + 1) {
      other = __ldcg(batch.seen + entry);
      if (!other) other = atomicCAS(batch.seen + entry, 0u, mine);
      if (!other || ((other ^ mine) <= index_bits && keys.same(key, (other & index_bits) - 1))) break;
    }
    result = other ? -1 - i64(other & index_bits) : __umul64hi(keys.hash(key, OWNER_SEED), batch.ranks);
  }
  batch.positions[key] = result;
}

// For each of a thread's keys, a tile holds the owner, or -1 unless the key leads, and the key's place among the
// block's leaders of that owner.
struct Tile {
  int owners[ITEMS];
  u32 places[ITEMS];

  __device__ static i64 key(int item) { return (i64(blockIdx.x) * ITEMS + item) * blockDim.x + threadIdx.x; }

  // Leaves the block's count for each owner in `tally`. Lanes with the same owner share one atomic.
  template <class K, class Position> __device__ Tile(const PartitionArguments<K, Position>& batch, u32* tally) {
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
      places[item] = __shfl_sync(ALL_LANES, first, leader) + __popc(peers & lanes_below());
    }
    __syncthreads();
  }
};

template <class K, class Position> __global__ void count_owners(const PartitionArguments<K, Position> batch) {
  u32* tally = dynamic_shared<u32>();
  Tile tile(batch, tally);
  for (int rank = threadIdx.x; rank < batch.ranks; rank += blockDim.x)
    if (tally[rank]) atomicAdd(batch.counts + rank, u64(tally[rank]));
}

// Each block claims a range of each owner's group from that owner's cursor, so no two keys get the same position.
template <class K, class Position> __global__ void group_keys(const PartitionArguments<K, Position> batch) {
  __shared__ u64 scratch[WARP];
  u64* starts = dynamic_shared<u64>();
  u32* tally = reinterpret_cast<u32*>(starts + batch.ranks);
  Tile tile(batch, tally);
  u64 passed = 0;
  for (int first = 0; first < batch.ranks; first += blockDim.x) {
    int rank = first + threadIdx.x;
    Scanned<u64> groups = block_scan(rank < batch.ranks ? batch.counts[rank] : 0, scratch);
    if (rank < batch.ranks && tally[rank])
      starts[rank] = passed + groups.before + atomicAdd(batch.cursors + rank, u64(tally[rank]));
    passed += groups.total;
    __syncthreads();
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (tile.owners[item] < 0) continue;
    i64 position = batch.positions[tile.key(item)] = starts[tile.owners[item]] + tile.places[item];
    batch.keys.copy(tile.key(item), batch.grouped, position);
  }
}

// Gives the other occurrences their leader's position. It reads only leaders' positions, and writes only the others'.
template <class K, class Position> __global__ void follow(const PartitionArguments<K, Position> batch) {
  for (i64 key = thread_in_grid(); key < batch.length; key += threads_in_grid())
    if (Position entry = batch.positions[key]; entry < -1) batch.positions[key] = batch.positions[-2 - i64(entry)];
}

}  // namespace ks::distributed
