// Push: one cooperative kernel, since only the device knows which levels are full.
#pragma once
#include "queueing/flush.cuh"
#include "queueing/records.cuh"
#include "runtime/collective.cuh"

constexpr int MAX_CHUNK = 16384;
constexpr int SORT_TILE = 1024;
constexpr int SORT_ITEMS = 3;
constexpr int MAX_TILES = MAX_CHUNK / SORT_TILE;

// The workspace: a chunk as sorted tiles, without its masked entries.
template <class Rank> struct Tiles {
  Rank ranks[MAX_TILES][SORT_TILE];
  u32 rows[MAX_TILES][SORT_TILE];
  u32 lengths[MAX_TILES];
  u32 dropped[MAX_LEVELS];
};

template <class Rank> struct Batch {
  const u8* mask;
  i64 n, chunk;
  Tiles<Rank>* tiles;
};

// Neighbouring warps of a task lie in different blocks, so that a short task still uses every multiprocessor.
__device__ __forceinline__ u32 spread_thread(int warp) { return (warp * gridDim.x + blockIdx.x) * WARP + lane_index(); }

// `keys` and `mask` begin with the chunk.
template <class T, class Rank>
__device__ __forceinline__ void sort_tile(const Bits<T>* keys, const u8* mask, int chunk_length, bool largest, int tile,
                                          Tiles<Rank>& tiles, PushShared<Rank>& shared) {
  constexpr int LOADS = ceil_div(SORT_TILE, PUSH_THREADS);
  const int first = tile * SORT_TILE + threadIdx.x * LOADS, end = min(chunk_length, (tile + 1) * SORT_TILE);
  Bits<T> loaded[LOADS];
  bool kept[LOADS];
  u32 count = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    loaded[i] = first + i < end ? keys[first + i] : 0;
    count += kept[i] = first + i < end && (!mask || mask[first + i]);
  }
  Scanned<u32> place{threadIdx.x * LOADS, u32(end - tile * SORT_TILE)};
  __syncthreads();
  if (mask) place = block_scan(count, shared.scratch);
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    if (kept[i]) shared.pairs[place.before++] = {rank_of<T>(loaded[i], largest), u32(first + i)};
  }
  block_sort<SORT_ITEMS>(shared.pairs, place.total, ByRank());
  for (int i = threadIdx.x; i < place.total; i += PUSH_THREADS) {
    const Pair<Rank> pair = shared.pairs[i];
    tiles.ranks[tile][i] = pair.rank;
    tiles.rows[tile][i] = pair.index;
  }
  if (threadIdx.x == 0) tiles.lengths[tile] = place.total;
}

// Makes the sorted tiles the run of the empty last level, and stores their records. Entry number i of all the tiles
// gets the ith free slot, and its place in the run is its index in their merge: both are its alone.
template <class Rank, int FIELDS>
__device__ __forceinline__ void admit(const Queue<Rank>& queue, PushShared<Rank>& shared, const Tiles<Rank>& tiles,
                                      int tile_count, const Fields<FIELDS>& fields, i64 first_row) {
  constexpr int LANES = MAX_TILES / SEARCHES;
  Contents& contents = shared.contents;
  const int level = queue.levels - 1;
  const u32 size = contents.size, free_slots = contents.free_slots();
  const u32 length = lane_index() < tile_count ? tiles.lengths[lane_index()] : 0;
  const u32 through = warp_inclusive_sum(length), total = __shfl_sync(ALL_LANES, through, WARP - 1);
  const auto length_of = [&](int tile) { return __shfl_sync(ALL_LANES, length, tile); };
  const auto slot_of = [&](int tile, u32 index) {
    const u32 number = __shfl_sync(ALL_LANES, through - length, tile) + index;
    return number < free_slots ? queue.free[free_slots - 1 - number] : size + number;
  };

  // LANES threads share the searches for an entry's place.
  for (u32 task = spread_thread(warp_index()); task < tile_count * SORT_TILE * LANES; task += threads_in_grid()) {
    const u32 tile = task / LANES / SORT_TILE, index = task / LANES % SORT_TILE, part = task % LANES;
    const Rank rank = tiles.ranks[tile][index];
    const bool exists = index < length_of(tile);
    const u32 slot = slot_of(tile, index);
    u32 before = count_before(rank, [&](int i) {
      const u32 other = i * LANES + part, other_length = length_of(other);
      return Rival<Rank>{tiles.ranks[other], exists && other != tile ? other_length : 0, other < tile};
    });
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) before += __shfl_xor_sync(ALL_LANES, before, step);
    if (exists && part == 0) {
      queue.ranks[queue.starts[level] + before + index] = rank;
      queue.slots[queue.starts[level] + before + index] = slot;
    }
  }

  // The warps that had the least of that work go first here.
  const int from_last = PUSH_WARPS - 1 - warp_index();
  for (u32 task = spread_thread(from_last); task < tile_count * SORT_TILE; task += threads_in_grid()) {
    const u32 tile = task / SORT_TILE, index = task % SORT_TILE;
    const i64 row = first_row + tiles.rows[tile][index];
    const bool exists = index < length_of(tile);
    u8* record = queue.record(slot_of(tile, index));
#pragma unroll 1
    for (int i = 0; i < FIELDS; ++i) {
      const Field field = fields[i];
      move_field(field, exists ? record + field.offset : nullptr, field.array + row * field.bytes);
    }
  }

  __syncthreads();
  if (threadIdx.x == 0) {
    contents.runs[level] = {0, 0, total};
    contents.size += total;
    contents.slots_used = max(contents.slots_used, contents.size);
  }
  __syncthreads();
}

// Drops the worst entries that exceed the capacity. Their distances from the end of the merged tails are distinct and
// gapless, and give each its own place on the free stack. `dropped` is zero after the first barrier.
template <class Rank>
__device__ __forceinline__ void evict(const Queue<Rank>& queue, PushShared<Rank>& shared, u32* dropped) {
  Contents& contents = shared.contents;
  const u32 excess = contents.size - queue.capacity, padded = ceil_div<u32>(excess, WARP) * WARP;
  if (thread_in_grid() < MAX_LEVELS) dropped[threadIdx.x] = 0;
  shared.tails.set(queue, contents, excess, false);
  grid_sync(&queue.header->barrier);

  const Windows& tails = shared.tails;
  for (u32 task = spread_thread(warp_index()); task < queue.levels * padded; task += threads_in_grid()) {
    const u32 level = task / padded, index = task % padded;
    bool drops = false;
    if (index < tails.length[level]) {
      const i64 position = tails.position[level] + index;
      const u32 slot = queue.slots[position];
      const u32 from_end = tails.total() - 1 - tails.merged_index(queue, level, index, queue.ranks[position]);
      drops = from_end < excess;
      if (drops) queue.free[contents.free_slots() + from_end] = slot;
    }
    const u32 count = __popc(__ballot_sync(ALL_LANES, drops));
    if (count && lane_index() == 0) atomicAdd(&dropped[level], count);
  }
  grid_sync(&queue.header->barrier);

  if (threadIdx.x < MAX_LEVELS) contents.runs[threadIdx.x].end -= dropped[threadIdx.x];
  if (threadIdx.x == 0) contents.size = queue.capacity, contents.overflowed = 1;
  __syncthreads();
}

// For each chunk, the first blocks sort its tiles while the others empty the last level; after a barrier all admit it.
// Every block reads the header before the first grid barrier, and one writes it after.
template <class T, int FIELDS>
__global__ void __launch_bounds__(PUSH_THREADS)
    push(const __grid_constant__ Queue<RankOf<T>> queue, const __grid_constant__ Batch<RankOf<T>> batch,
         const __grid_constant__ Fields<FIELDS> fields) {
  __shared__ PushShared<RankOf<T>> shared;
  await_previous_kernel();
  release_next_kernel();
  copy_contents(shared.contents, queue.header->contents);
  __syncthreads();

  for (i64 first = 0; first < batch.n; first += batch.chunk) {
    if (first) grid_sync(&queue.header->barrier);
    const int length = min(batch.chunk, batch.n - first), tile_count = ceil_div(length, SORT_TILE);
    empty_last_level(queue, shared, 2 * tile_count <= gridDim.x ? tile_count : 0);
    for (int tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
      sort_tile<T>(reinterpret_cast<const Bits<T>*>(fields[0].array) + first, batch.mask ? batch.mask + first : nullptr,
                   length, queue.largest, tile, *batch.tiles, shared);
    }
    grid_sync(&queue.header->barrier);
    admit(queue, shared, *batch.tiles, tile_count, fields, first);
    if (shared.contents.size > queue.capacity) evict(queue, shared, batch.tiles->dropped);
  }
  if (blockIdx.x == 0) copy_contents(queue.header->contents, shared.contents);
}
