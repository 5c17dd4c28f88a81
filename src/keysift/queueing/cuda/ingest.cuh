// Rank sort: a chunk of a batch is sorted in tiles, which are merged by rank into the last level's run.
//
// Both steps do more comparisons than a merge sort would, but far fewer in a row, and spread over the whole GPU.
#pragma once
#include "cuda/include/collective.cuh"
#include "queueing/cuda/records.cuh"
#include "queueing/cuda/search.cuh"

namespace ks::queueing {

constexpr int MAX_TILES = MAX_CHUNK / SORT_TILE;

// A chunk as sorted tiles, without its masked entries.
template <class SortKey> struct Tiles {
  SortKey sort_keys[MAX_TILES][SORT_TILE];
  u32 rows[MAX_TILES][SORT_TILE];
  u32 lengths[MAX_TILES];
};
static_assert(sizeof(Tiles<u64>) == 12 * MAX_CHUNK + 4 * MAX_TILES, "plans.py reserves this much");
static_assert(MAX_TILES <= WARP, "each lane holds one tile's length");

template <class SortKey> struct SortShared {
  alignas(16) SortKey sort_keys[SORT_TILE];
  u32 rows[SORT_TILE];
  u32 counts[PUSH_THREADS];
  u32 scratch[WARP];
};

// Loads the unmasked entries of a tile, followed by the highest sort key, and returns their number.
template <class T, class SortKey>
__device__ __forceinline__ u32 load_tile(const u8* keys, const u8* mask, int begin, int end, bool largest,
                                         SortShared<SortKey>& shared) {
  constexpr int LOADS = ceil_div(SORT_TILE, PUSH_THREADS);
  const int first = begin + threadIdx.x * LOADS;
  Bits<T> loaded[LOADS];
  bool kept[LOADS];
  u32 count = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    loaded[i] = first + i < end ? load_key<T>(keys, first + i) : 0;
    kept[i] = first + i < end && (!mask || mask[first + i]);
    count += kept[i];
  }
  Scanned<u32> place = mask ? block_scan(count, shared.scratch) : Scanned<u32>{threadIdx.x * LOADS, u32(end - begin)};
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    if (kept[i]) {
      shared.sort_keys[place.before] = sort_key_of<T>(loaded[i], largest);
      shared.rows[place.before++] = first + i;
    }
  }
  if (threadIdx.x < WARP && place.total + threadIdx.x < SORT_TILE) {
    shared.sort_keys[place.total + threadIdx.x] = ~SortKey(0);
  }
  __syncthreads();
  return place.total;
}

// Adds how many of 32 sort keys pass a test. The count is a float, whose units are idle while the integer ones compare.
template <class SortKey, class Test>
__device__ __forceinline__ void count_group(const SortKey* sort_keys, f32& count, Test test) {
  constexpr int N = 16 / sizeof(SortKey);
#pragma unroll
  for (int i = 0; i < WARP / N; ++i) {
    const Pack<SortKey, N> pack = reinterpret_cast<const Pack<SortKey, N>*>(sort_keys)[i];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (test(pack.at[k])) count += 1.0f;
    }
  }
}

// Writes one slice of a tile's entries to their places in the sorted tile. An entry's place is how many go before it,
// and so is its alone. `keys` and `mask` begin with the chunk.
template <class T, class SortKey>
__device__ __forceinline__ void sort_slice(const u8* keys, const u8* mask, int chunk_length, bool largest,
                                           int first, int width, Tiles<SortKey>& tiles, SortShared<SortKey>& shared) {
  const int tile = first / SORT_TILE, begin = tile * SORT_TILE;
  const u32 length = load_tile<T>(keys, mask, begin, min(chunk_length, begin + SORT_TILE), largest, shared);
  const u32 parts = PUSH_THREADS / width, part = threadIdx.x / width;
  const u32 index = first - begin + threadIdx.x % width, own_group = index - lane_index();
  const SortKey sort_key = shared.sort_keys[index];
  const u32 row = shared.rows[index];
  if (part < parts && own_group < length) {
    f32 count = part == 0 ? __popc(__match_any_sync(ALL_LANES, sort_key) & lanes_below()) : 0;
    u32 group = part * WARP;
    for (; group < own_group; group += parts * WARP) {
      count_group(shared.sort_keys + group, count, [=](SortKey other) { return other <= sort_key; });
    }
    for (; group < length; group += parts * WARP) {
      count_group(shared.sort_keys + group, count, [=](SortKey other) { return other < sort_key; });
    }
    shared.counts[threadIdx.x] = count;
  }
  __syncthreads();
  if (part == 0 && index < length) {
    u32 place = 0;
    for (int i = 0; i < parts; ++i) place += shared.counts[i * width + threadIdx.x];
    tiles.sort_keys[tile][place] = sort_key;
    tiles.rows[tile][place] = row;
  } else if (part == 0) {  // `ingest` loads these before it knows the length.
    tiles.sort_keys[tile][index] = tiles.rows[tile][index] = 0;
  }
  if (index == 0 && part == 0) tiles.lengths[tile] = length;
}

// A block ingests this many entries of a tile at a time. Each has a thread for every few tiles, which searches those,
// and one more, which stores its record.
constexpr int INGEST_SLICE = 128;
constexpr int INGEST_PARTS = MAX_TILES / SEARCHES;
static_assert(INGEST_SLICE * (INGEST_PARTS + 1) == PUSH_THREADS);

struct IngestShared {
  u32 counts[INGEST_PARTS][INGEST_SLICE];
};

// Merges the tiles into the empty last level. Entry number i of all the tiles gets the ith free slot, and its place
// in the run is its index in their merge: both are its alone.
template <class SortKey, int FIELDS>
__device__ __forceinline__ void ingest(const Queue<SortKey>& queue, Contents& contents, IngestShared& shared,
                                      const Tiles<SortKey>& tiles, int chunk_length, const Fields<FIELDS>& fields,
                                      i64 first_row) {
  const int level = queue.levels - 1, part = threadIdx.x / INGEST_SLICE, in_slice = threadIdx.x % INGEST_SLICE;
  const u32 lengths = lane_index() * SORT_TILE < chunk_length ? tiles.lengths[lane_index()] : 0;
  const auto length_of = [&](int tile) { return __shfl_sync(ALL_LANES, lengths, tile); };

  for (int first = blockIdx.x * INGEST_SLICE; first < chunk_length; first += gridDim.x * INGEST_SLICE) {
    const int tile = first / SORT_TILE, index = first % SORT_TILE + in_slice;
    const SortKey stored = tiles.sort_keys[tile][index];
    const u32 row = tiles.rows[tile][index];
    const int length = length_of(tile), lanes = length - (index - lane_index());
    const bool exists = index < length;
    u32 slot = 0;
    if (lanes > 0 && part < INGEST_PARTS) {
      const SortKey sort_key = __shfl_sync(ALL_LANES, stored, min(lane_index(), lanes - 1));
      shared.counts[part][in_slice] = count_before(sort_key, MAX_CHUNK, [&](int i) {
        const int other = part * SEARCHES + i;
        return SortedList<SortKey>{tiles.sort_keys[other], other == tile ? 0 : length_of(other), other < tile};
      });
    } else if (lanes > 0) {
      const u32 number = warp_reduce(lane_index() < tile ? lengths : 0, Plus()) + index;
      slot = queue.free_slot(contents, number);
#pragma unroll 1
      for (int i = 0; i < FIELDS; ++i) {
        const Field field = fields[i];
        const u8* source = field.array + (first_row + row) * field.bytes;
        move_field(field, exists ? queue.record(slot) + field.offset : nullptr, source);
      }
    }
    __syncthreads();
    if (exists && part == INGEST_PARTS) {
      i64 position = queue.starts[level] + index;
#pragma unroll
      for (int i = 0; i < INGEST_PARTS; ++i) position += shared.counts[i][in_slice];
      queue.sort_keys[position] = stored;
      queue.slots[position] = slot;
    }
    __syncthreads();
  }

  const u32 total = warp_reduce(lengths, Plus());
  __syncthreads();
  if (threadIdx.x == 0) {
    contents.runs[level] = {0, 0, total};
    contents.add(total);
  }
  __syncthreads();
}

}  // namespace ks::queueing
