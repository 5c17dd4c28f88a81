// Streaming top-k with a running threshold: a block reads a long row once, and keeps the candidates in shared memory.
//
// The first threshold comes from a sample, and lets a little more than k scores pass. When the buffer fills, a radix
// select keeps its k best, and the worst of those is the new threshold. If fewer than k scores pass, the row is read
// again with a looser one. So the sample decides the time, and never the result. Candidates stay in order of position,
// which makes ties stable. Each warp stages its own part of a tile, so a tile costs one barrier, that of its scan.
#pragma once
#include "cuda/include/block_sort.cuh"
#include "cuda/include/radix_select.cuh"
#include "selection/cuda/tile_ring.cuh"

namespace ks::selection {

struct StreamArguments { KS_FIELDS(selection, StreamArguments) };

// The candidates of one block, which are also the source of keys for its radix select.
template <class V, int THREADS> struct CandidateBuffer {
  using Key = KeyOf<V>;
  static constexpr u32 begin = 0;
  SortItem<V>* items;
  u32 end = 0, turn = 0;

  __device__ __forceinline__ Pack<Key, 4> quad(u32 i) const {
    const auto four = *reinterpret_cast<const Pack<SortItem<V>, 4>*>(items + i);
    return {four.at[0].key, four.at[1].key, four.at[2].key, four.at[3].key};
  }

  // A scan with one barrier: two sets of the warps' totals take turns.
  __device__ __forceinline__ Scanned<u32> scan(u32 count) {
    __shared__ u32 totals[2][THREADS / WARP];
    const u32 through = warp_inclusive_sum(count);
    turn ^= 1;
    if (lane_index() == WARP - 1) totals[turn][warp_index()] = through;
    __syncthreads();
    const u32 total = lane_index() < THREADS / WARP ? totals[turn][lane_index()] : 0;
    return {warp_reduce(lane_index() < warp_index() ? total : 0, Plus()) + through - count, warp_reduce(total, Plus())};
  }

  __device__ __forceinline__ static auto& histogram() {
    __shared__ SharedHistogram<u32, THREADS> shared;
    return shared;
  }

  // Keeps the k best of more, and returns a key that none of them exceeds. Items only move down, and the barrier of
  // each round's scan parts its reads from its writes.
  __device__ __forceinline__ Key keep_best(u32 k) {
    BlockGroup<THREADS> block;
    __syncthreads();
    const RadixSelect select(block, histogram(), *this, k);
    const auto best = select.find_threshold(select.find_range(), k);
    u32 better = 0, tied = 0;
#pragma unroll 1
    for (u32 base = 0; base < end; base += 4 * THREADS) {
      const u32 i = base + 4 * threadIdx.x;
      Pack<SortItem<V>, 4> four;
      u32 counts = 0;
      if (i < end) four = *reinterpret_cast<const Pack<SortItem<V>, 4>*>(items + i);
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        if (i + j < end && four.at[j].key <= best.last) counts += four.at[j].key < best.last ? 1 : 1 << 16;
      }
      const Scanned<u32> scanned = scan(counts);
      u32 tie = tied + (scanned.before >> 16), slot = better + (scanned.before & 0xffff) + min(tie, best.ties);
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        if (i + j >= end || four.at[j].key > best.last) continue;
        if (four.at[j].key < best.last || tie++ < best.ties) items[slot++] = four.at[j];
      }
      better += scanned.total & 0xffff, tied += scanned.total >> 16;
    }
    __syncthreads();
    end = k;
    return best.last;
  }

  // Calls put(rank, item) for the k best, by a bucket sort into `spare` and then an enumeration sort of each bucket.
  // If a bucket is crowded, it returns false and changes nothing.
  template <class Put> __device__ __forceinline__ bool sort_by_buckets(u32 k, SortItem<V>* spare, Put put) {
    u32* const cursors = histogram().bins[0].at;
    TwoValues<Key> mine = {WORST<V>, WORST<V>};
    histogram().bins[threadIdx.x] = {};
    for (u32 i = threadIdx.x; i < end; i += THREADS)
      mine = {min(mine.first, items[i].key), min(mine.second, ~items[i].key)};
    const auto range = BlockGroup<THREADS>().reduce(reduce_lanes(mine, Min()), Min(), ALL_WARPS);
    const int shift = bit_length((~range.second - range.first) / (4 * THREADS));
    const auto bucket_of = [&](const SortItem<V>& item) { return u32((item.key - range.first) >> shift); };
    for (u32 i = threadIdx.x; i < end; i += THREADS) atomicAdd(cursors + bucket_of(items[i]), 1u);
    __syncthreads();
    const Pack<u32, 4> sizes = histogram().bins[threadIdx.x];
    Pack<u32, 4> starts = {scan(sizes.at[0] + sizes.at[1] + sizes.at[2] + sizes.at[3]).before};
    bool crowded = false;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j) starts.at[j] = starts.at[j - 1] + sizes.at[j - 1];
      crowded |= starts.at[j] < k && sizes.at[j] > (sizeof(SortItem<V>) == 8 ? STREAM_BUCKET : STREAM_WIDE_BUCKET);
    }
    histogram().bins[threadIdx.x] = starts;
    if (__syncthreads_or(crowded)) return false;
    for (u32 i = threadIdx.x; i < end; i += THREADS) {
      const SortItem<V> item = items[i];
      spare[atomicAdd(cursors + bucket_of(item), 1u)] = item;
    }
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < end; i += THREADS) {
      const SortItem<V> item = spare[i];
      const u32 bucket = bucket_of(item), start = bucket ? cursors[bucket - 1] : 0, stop = cursors[bucket];
      if (start >= k) break;
      u32 rank = start & ~1u;  // Items are read in pairs. An earlier bucket's all beat this one, and a later one's none.
#pragma unroll 2
      for (u32 other = rank; other + 1 < min(stop + 1, end); other += 2) {
        const auto pair = *reinterpret_cast<const Pack<SortItem<V>, 2>*>(spare + other);
        rank += pair.at[0].beats(item) + pair.at[1].beats(item);
      }
      if (stop == end && end % 2) rank += spare[end - 1].beats(item);
      if (rank < k) put(rank, item);
    }
    return true;
  }
};

// Each thread samples scores from all over the row, in runs of 8 with its neighbours. Returns a key that the best
// samples of `rank` threads reach, or of a few more, which one warp finds by bisection.
template <int THREADS, class V>
__device__ __forceinline__ KeyOf<V> sampled_key(const Row<V>& row, u32 rank, KeyOf<V>* scratch) {
  using Key = KeyOf<V>;
  const u32 gap = u32(row.length) / (STREAM_SAMPLES * THREADS) * 8;
  const u32 first = threadIdx.x / 8 * gap + gap / 16 * 8 + threadIdx.x % 8;
  Key best = WORST<V>;
#pragma unroll
  for (u32 j = 0; j < STREAM_SAMPLES; ++j) best = min(best, key_of<V>(row.score(first + j * (THREADS / 8) * gap)));
  scratch[threadIdx.x] = best;
  __syncthreads();
  if (warp_index() == 0) {
    Key keys[THREADS / WARP], low = WORST<V>, high = 0;
#pragma unroll
    for (int i = 0; i < THREADS / WARP; ++i) {
      keys[i] = scratch[i * WARP + lane_index()];
      low = min(low, keys[i]), high = max(high, keys[i]);
    }
    low = warp_reduce(low, Min()), high = warp_reduce(high, Max());
    while (low < high) {
      const Key middle = low + (high - low) / 2;
      u32 count = 0;
#pragma unroll
      for (const Key key : keys) count += key <= middle;
      count = warp_reduce(count, Plus());
      if (count < rank) low = middle + 1;
      else high = middle;
      if (count - rank <= rank / 16) break;
    }
    if (lane_index() == 0) scratch[0] = high;
  }
  __syncthreads();
  return scratch[0];
}

// Passes the scores whose keys are below a limit. Where no number has that key, it passes them all.
template <class V> struct Filter {
  typename V::Score bound = 0;
  bool passes_all = true;

  __device__ __forceinline__ void pass_below(KeyOf<V> limit) {
    using T = typename V::Type;
    bound = score_of<V>(limit);
    passes_all = is_float<T> && (bound & ~SIGN_BIT<T>) > INFINITY_BITS<T>;
  }
};

// Each block takes one row. Where buckets fail, a merge sort takes ITEMS winners for each thread.
template <class V, int THREADS, int STAGES, int ITEMS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS) stream_rows(const __grid_constant__ StreamArguments call) {
  using Ring = TileRing<V, THREADS, STAGES>;
  using T = typename V::Type;
  const Row<V> row = Row<V>::load(call.job, blockIdx.x);
  const Ring ring(row);
  const u32 k = row.k, capacity = call.capacity, tiles = ceil_div(ring.end, Ring::TILE);
  CandidateBuffer<V, THREADS> buffer = {reinterpret_cast<SortItem<V>*>(dynamic_shared<u8>() + call.ring_bytes)};

  // On average `expected` threads sample a winner. Three standard deviations more make a second read rare.
  f32 misses = 1.0f;
#pragma unroll
  for (int j = 0; j < STREAM_SAMPLES; ++j) misses *= 1.0f - f32(k) / f32(max(u32(row.length), max(k, 1u)));
  const f32 expected = THREADS * (1.0f - misses);
#pragma unroll 1
  for (u32 rank = expected + 3 * sqrtf(expected * misses) + 3;; rank *= 3) {
#pragma unroll 1
    for (u32 tile = 0; tile < STAGES; ++tile) ring.fetch(tile, tile);
    Filter<V> filter;
    if (row.length >= STREAM_SAMPLES * THREADS && rank < THREADS) {
      const KeyOf<V> last = sampled_key<THREADS>(row, rank, reinterpret_cast<KeyOf<V>*>(buffer.items));
      if (last < key_of<V>(V::WORST_SCORE)) filter.pass_below(last + 1);
    }
    buffer.end = 0;
#pragma unroll 1
    for (u32 tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      const u32 first = tile * Ring::TILE + threadIdx.x * Ring::SCORES;
      auto mask = ring.existing(first);
      ring.wait_for_oldest();
      while (true) {
        if (!filter.passes_all) mask &= ring.better_than(filter.bound, stage);
        const Scanned<u32> scanned = buffer.scan(sizeof(mask) == 8 ? __popcll(mask) : __popc(mask));
#pragma unroll 1
        for (u32 slot = buffer.end + scanned.before; mask && slot < capacity; mask &= mask - 1) {
          const u32 i = (sizeof(mask) == 8 ? __ffsll(mask) : __ffs(mask)) - 1;
          buffer.items[slot++] = {first + i - ring.lead, key_of<V>(ring.score(stage, i))};
        }
        buffer.end += scanned.total;
        if (buffer.end <= capacity) break;
        buffer.end = capacity;
        filter.pass_below(buffer.keep_best(k));
      }
      __syncwarp();
      ring.fetch(tile + STAGES, stage);
    }
    __syncthreads();
    if (buffer.end >= k) break;
  }

  const auto put = [&](u32 rank, const SortItem<V>& item) {
    auto value = score_of<V>(item.key);
    const typename V::Score magnitude = value & ~SIGN_BIT<T>;  // A key does not keep the bits of a zero or a NaN.
    if (is_float<T> && (magnitude == 0 || magnitude > INFINITY_BITS<T>)) value = row.score(item.position);
    row.store(call.job, row.slot(rank), value, item.position);
  };
  row.pad(k + threadIdx.x, THREADS);
  if (k == 0 || (V::SORTED && buffer.sort_by_buckets(k, dynamic_shared<SortItem<V>>(), put))) return;
  if (buffer.end > k) buffer.keep_best(k);
  if constexpr (V::SORTED) block_sort<ITEMS>(buffer.items, k, [](auto a, auto b) { return a.key < b.key; });
  for (u32 rank = threadIdx.x; rank < k; rank += THREADS) put(rank, buffer.items[rank]);
}

}  // namespace ks::selection
