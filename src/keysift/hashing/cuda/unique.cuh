// Deduplication with a scratch hash set of positions. Whenever two positions of a key meet there, the later one becomes
// a repeat that names the earlier. So each key's positions form a tree whose root is its first, whatever the timing,
// and a rank scan over the repeats gives the ids.
//
// A long batch is surveyed first, to size the set. If that would not fit in the cache, the batch is partitioned, and
// each region is deduplicated in shared memory.
#pragma once
#include "hashing/cuda/hyperloglog.cuh"
#include "hashing/cuda/partition.cuh"
#include "hashing/cuda/sums.cuh"

namespace ks::hashing {

struct Survey {
  u64 estimate;
  u64 placed;  // This many positions went through the regions.
  u32 barrier;
};
static_assert(sizeof(Survey) <= RECORD_BYTES);

template <class T> struct UniqueArguments {
  KS_FIELDS(hashing, UniqueArguments)

  __device__ void link(u32 first, u32 later) const {
    red_or(repeats + later / WARP, 1u << later % WARP);
    if (inverse) links[later] = first;
  }

  __device__ void note_repeats(u32 first, u32 number) const {
    red_or(repeated + first / WARP, 1u << first % WARP);
    links[first] = number;
  }
};

template <class T>
__global__ void __launch_bounds__(SKETCH_THREADS) survey_keys(const __grid_constant__ UniqueArguments<T> arguments) {
  const auto& batch = arguments.batch;
  i64 estimate = estimate_distinct<T>(batch, arguments.seed, 1, arguments.sketch, [](i64) { return true; });
  if (estimate == NONE) return;
  if (threadIdx.x == 0) arguments.survey->estimate = estimate;
  if (!arguments.partition.job || estimate < arguments.bulk_from) return;
  bool chosen = suits_bulk<T, SKETCH_THREADS>(batch, arguments.seed);
  if (threadIdx.x == 0) *arguments.partition.job = {chosen, false, nullptr, {0, arguments.seed}};
}

// A block takes a region at a time. Records with one home form a chain, with no probing and one atomic each. The last
// of a key's records in its chain stands for the key, and holds its first position and its number of repeats.
template <class T, class R>
__global__ void __launch_bounds__(THREADS, MAX_THREADS_PER_SM / THREADS)
    deduplicate_regions(const __grid_constant__ UniqueArguments<T> arguments) {
  constexpr u32 EACH = UNIQUE_ROOM / THREADS, END = UNIQUE_ROOM;
  __shared__ Conditional<T::SHORT, u32, u64> codes[UNIQUE_ROOM];
  __shared__ u32 heads[UNIQUE_ROOM], firsts[UNIQUE_ROOM], tallies[UNIQUE_ROOM];
  __shared__ u16 next[UNIQUE_ROOM];
  const Bins& regions = arguments.partition.regions;
  pdl_wait();
  pdl_launch_dependents();
  if (!arguments.partition.job->chosen) return;
  u64 placed = 0;
  for (u32 region = blockIdx.x; region < regions.size; region += gridDim.x) {
    u32 length = regions.length_of(region);
    R records[EACH];
    auto for_each = [&](auto visit) {
#pragma unroll
      for (u32 k = 0; k < EACH; ++k)
        if (u32 j = k * THREADS + threadIdx.x; j < length) visit(j, records[k]);
    };
    for_each([&](u32 j, R& record) { record = regions.as<R>().load(region * regions.room + j); });
#pragma unroll
    for (u32 k = 0; k < EACH; ++k) heads[k * THREADS + threadIdx.x] = END;
    __syncthreads();
    for_each([&](u32 j, R& record) {
      codes[j] = record.code(), firsts[j] = record.position(), tallies[j] = 0;
      next[j] = atomicExch(heads + u32(record.code()) % UNIQUE_ROOM, j);
    });
    __syncthreads();
    for_each([&](u32 j, R& record) {
      u32 last = j;
#pragma unroll 1
      for (u32 other = next[j]; other != END; other = next[other]) last = codes[other] == record.code() ? other : last;
      if (last == j) return;
      u32 mine = record.position(), rival = atomicMin(firsts + last, mine);
      arguments.link(min(mine, rival), max(mine, rival));
      if (arguments.counts) atomicAdd(tallies + last, 1u);
    });
    if (arguments.counts) {
      __syncthreads();
      for_each([&](u32 j, R&) {
        if (tallies[j]) arguments.note_repeats(firsts[j], tallies[j]);
      });
    }
    placed += length;
  }
  if (threadIdx.x == 0) red_add(&arguments.survey->placed, placed);
}

// Enters the positions that no region has taken into a set of `pairs` pairs of slots. A slot holds the hash of a short
// key, or 32 bits of that of a longer one, above `n - position`. The keys that a partition leaves over share the top of
// their hashes, so the home comes from the bottom.
template <class T>
__device__ __forceinline__ void meet_directly(const UniqueArguments<T>& arguments, const Call& call, u32 pairs,
                                              bool all, Adder<u32>& adder) {
  const auto& batch = arguments.batch;
  u64* slots = arguments.slots;
  const u32 n = batch.size;
  auto home = [&](u64 tag) {
    return slots + 2ull * __umulhi(T::COMPACT ? u32(tag >> 32) * 0x9e3779b1u : u32(tag), pairs);
  };
  auto hash = [&](u32 i) { return T::tag_of(batch[i], call.seed); };
  auto look = [&](u32, u64 tag) { return load_cached(home(tag)); };
  auto enter = [&](u32 i, bool live, u64 tag, u64 seen) {
    u32 rival = i;
    if (live && (all || arguments.partition.has_left(tag))) {
      u64 mine = tag >> 32 << 32 | (n - i), *slot = home(tag);
      auto is_mine = [&] {
        return seen >> 32 == tag >> 32 && (T::COMPACT || T::same_key(batch[i], batch[n - u32(seen)]));
      };
#pragma unroll 1
      while ((seen || (seen = atomicCAS(slot, 0ull, mine))) && !is_mine()) {
        if (++slot == slots + 2ull * pairs) slot = slots;
        seen = load_cached(slot);
      }
      if (seen && arguments.counts) adder.add(arguments.tallies + (slot - slots), 1);
      if (seen && seen < mine) seen = atomicMax(slot, mine);
      if (seen) rival = n - u32(seen);
      if (rival > i) arguments.link(i, rival);
      if (rival < i && arguments.inverse) arguments.links[i] = rival;
    }
    u32 word = __ballot_sync(ALL_LANES, rival < i);
    if (word && lane_index() == 0) red_or(arguments.repeats + i / WARP, word);
  };
  // The first keys of a long batch go ahead, and settle the frequent ones. The others read those from their caches.
  for (u32 begin = 0, end = n > 16 * SCOUTS ? SCOUTS : n;; begin = end, end = n) {
    grid_stride_ahead<UNIQUE_AHEAD>(begin, end, hash, look, enter);
    if (end == n) return;
    call.sync();
  }
}

template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) unique(const __grid_constant__ UniqueArguments<T> arguments) {
  __shared__ Adder<u32> adder;
  const auto& batch = arguments.batch;
  const u32 n = batch.size;
  const Call call = {0, arguments.seed, 0, &arguments.survey->barrier};
  pdl_wait();
  if (i64 left = arguments.sketch ? n - arguments.survey->placed : n) {
    i64 size = arguments.most_slots;
    if (arguments.sketch) {
      i64 keys = min(i64(arguments.survey->estimate), left);
      size = min(size, max(UNIQUE_SLOTS_PER_ESTIMATE * keys, min(32 * keys, i64(UNIQUE_SPARSE_SLOTS))));
    } else {
      grid_stride(ceil_div<i64>(n, WARP), [&](i64 word) { arguments.repeats[word] = arguments.repeated[word] = 0; });
    }
    grid_stride(size / 2, [&](i64 pair) {
      reinterpret_cast<Pack<u64, 2>*>(arguments.slots)[pair] = {};
      if (arguments.counts) reinterpret_cast<u64*>(arguments.tallies)[pair] = 0;
    });
    if (arguments.counts) adder.start();
    call.sync();
    meet_directly(arguments, call, size / 2, left == n, adder);
    if (arguments.counts) adder.finish();
    call.sync();
    grid_stride(arguments.counts ? size / 2 * 2 : 0, [&](i64 slot) {
      if (u32 number = arguments.tallies[slot]) arguments.note_repeats(n - u32(arguments.slots[slot]), number);
    });
  }

  Ranks repeats(call.barrier, arguments.repeats, n, arguments.ranks);
  if (thread_in_grid() == 0) *arguments.distinct = n - repeats.total;
  auto is_first = [&](u32 i) { return !repeats.has(i); };
  auto link_of = [&](u32 i, bool first) {
    if (first) batch.prefetch_key(i);
    return !first && arguments.inverse ? arguments.links[i] : i;
  };
  grid_stride_ahead<UNIQUE_AHEAD>(0u, n, is_first, link_of, [&](u32 i, bool live, bool first, u32 root) {
    if (!live || !(first || arguments.inverse)) return;
    while (!first && repeats.has(root)) root = arguments.links[root];
    i64 id = root - repeats.before(root);
    if (arguments.inverse) arguments.inverse[i] = id;
    if (!first) return;
    T::copy_key(arguments.keys + id * T::KEYS, batch[i]);
    if (arguments.firsts) arguments.firsts[id] = i;
    if (arguments.counts)
      arguments.counts[id] = 1 + (arguments.repeated[i / WARP] >> i % WARP & 1 ? arguments.links[i] : 0);
  });
}

}  // namespace ks::hashing
