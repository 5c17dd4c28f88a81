// Radix partitioning of a batch by region, in two passes, after which a block can work on a region in shared memory.
//
// Bins have a fixed room, so no pass has to count first. The keys of a bin that overflows, and those of spare slots,
// are left over: a last kernel takes them to the table directly. All occurrences of a key go the same way.
#pragma once
#include "hashing/cuda/cooperative.cuh"

namespace ks::hashing {

// An earlier kernel leaves this for the partition and for what follows it.
struct Job {
  u32 chosen;  // If it is zero, the whole batch is left over.
  u32 any_left;
  const u8* mask;
  Call call;
};
static_assert(sizeof(Job) <= RECORD_BYTES);

// Views memory as `size` records. A word that would spoil the alignment of the others lies in an array of its own.
template <class R> struct Records {
  static constexpr int HEAD = R::WORDS >= 4 ? 4 : R::WORDS >= 2 ? 2 : 1;
  using Head = Pack<u32, HEAD>;
  Head* heads;
  u32* tails;

  __device__ Records(void* memory, i64 size)
      : heads(static_cast<Head*>(memory)), tails(reinterpret_cast<u32*>(heads + size)) {}

  template <class Index> __device__ __forceinline__ R load(Index i) const {
    R record;
    Head head = heads[i];
#pragma unroll
    for (int k = 0; k < R::WORDS; ++k) record.words[k] = k < HEAD ? head.at[k % HEAD] : tails[i];
    return record;
  }

  template <class Index> __device__ __forceinline__ void store(Index i, const R& record) const {
    Head head;
#pragma unroll
    for (int k = 0; k < HEAD; ++k) head.at[k] = record.words[k];
    heads[i] = head;
    if constexpr (R::WORDS > HEAD) tails[i] = record.words[HEAD];
  }
};

struct Bins {
  KS_FIELDS(hashing, Bins)

  template <class R> __device__ Records<R> as() const { return {records, size * room}; }
  __device__ bool overflowed(u32 bin) const { return cursors[bin] > room; }
  __device__ u32 length_of(u32 bin) const { return overflowed(bin) ? 0 : cursors[bin]; }
};

struct Partition {
  KS_FIELDS(hashing, Partition)

  __device__ u32 region_of(u64 tag) const { return __umulhi(u32(tag >> 32), u32(regions.size)); }

  __device__ bool has_left(u64 tag) const {
    return Slots::is_spare(tag) || groups.overflowed(region_of(tag) >> shift) || regions.overflowed(region_of(tag));
  }
};

// A record has as many 32-bit words as it needs of a key's code, a value and a position.
template <int KEY, int VALUE, int POSITION> struct Record {
  static constexpr int WORDS = KEY + VALUE + POSITION;
  static constexpr bool HAS_VALUE = VALUE;
  u32 words[WORDS];

  static __device__ __forceinline__ Record of(u64 key, u64 value, u32 position) {
    Record record;
#pragma unroll
    for (int k = 0; k < WORDS; ++k)
      record.words[k] = k < KEY ? key >> 32 * k : k < KEY + VALUE ? value >> 32 * (k - KEY) : position;
    return record;
  }

  template <int AT, int LENGTH> __device__ u64 field() const {
    return words[AT] | (LENGTH > 1 ? u64(words[AT + LENGTH - 1]) << 32 : 0);
  }
  __device__ u64 code() const { return field<0, KEY>(); }
  __device__ u64 value() const { return field<VALUE ? KEY : 0, VALUE>(); }
  __device__ u32 position() const { return words[WORDS - 1]; }
};

// Says whether a sample of the batch is mostly unmasked, nearly free of repeats, and not in runs. If not, direct access
// is cheaper, since keys come back while they are cached. A whole block of BLOCK threads calls, and each takes a few
// adjacent keys. Repeats meet in a table without probing, which misses few of them.
template <class T, int BLOCK> __device__ __forceinline__ bool suits_bulk(const typename T::Batch& batch, u64 seed) {
  constexpr u32 SIZE = 2 * BULK_SAMPLES, EACH = BULK_SAMPLES / BLOCK;
  __shared__ u32 seen[SIZE];
  const u32 stride = (batch.size - EACH) / BLOCK;
  const u32 first = threadIdx.x * stride + __umulhi(u32(mix(threadIdx.x)), stride);
  u32 prints[EACH], repeats = 0, repeated = 0;
#pragma unroll
  for (u32 k = 0; k < EACH; ++k) prints[k] = u32(T::tag_of(batch[first + k], seed) >> 32) | 1u << 31;
  const bool counts = batch.has(first) && prints[0] != prints[1];
  for (u32 k = threadIdx.x; k < SIZE; k += BLOCK) seen[k] = 0;
  if (__syncthreads_count(counts) < BLOCK * 2 / 3) return false;
#pragma unroll
  for (u32 k = 0; k < EACH; ++k) {
    if (k && prints[k] == prints[k - 1]) continue;
    if (batch.has(first + k) && atomicExch(seen + prints[k] % SIZE, prints[k]) == prints[k]) repeats |= 1 << k;
  }
  if (__syncthreads_count(repeats) > BULK_SAMPLES / 64) return false;
#pragma unroll
  for (u32 k = 0; k < EACH; ++k) repeated += repeats >> k & 1 && atomicExch(seen + prints[k] % SIZE, 0u);
  return __syncthreads_count(repeated) <= BULK_REPEATED_SAMPLES;
}

template <class T> struct PartitionArguments { KS_FIELDS(hashing, PartitionArguments) };

// The first pass sorts the batch into groups of regions; the second sorts each group into its regions. A block orders a
// tile by bin in shared memory, and reserves a run in each bin through its cursor, which starts as zero. Each thread
// holds ITEMS records and looks after BINS bins.
template <class T, class R, int ITEMS, int BINS, bool SECOND>
__global__ void __launch_bounds__(THREADS, 2) radix_partition(const __grid_constant__ PartitionArguments<T> arguments) {
  const Partition& partition = arguments.partition;
  const Bins &groups = partition.groups, &to = SECOND ? partition.regions : groups;
  const auto& batch = arguments.batch;
  constexpr u32 TILE = ITEMS * THREADS, DROPPED = ~0u;
  static_assert(TILE <= 1 << 16 && BINS * THREADS < 1 << 16, "a record's bin and its rank there share a word");
  __shared__ u32 starts[BINS * THREADS], offsets[BINS * THREADS], partial[WARP];
  const Records<R> staged(dynamic_shared<uint4>(), TILE);
  pdl_wait();
  pdl_launch_dependents();
  if (!partition.job->chosen) return;
  const u64 seed = partition.job->call.seed;
  const u8* mask = partition.job->mask;
  const u32 shift = partition.shift, room = to.room;

  u32 tiles_of_group = ceil_div<i64>(SECOND ? groups.room : batch.size, TILE);
  for (u32 tile = blockIdx.x; tile < (SECOND ? groups.size : 1) * tiles_of_group; tile += gridDim.x) {
    u32 group = SECOND ? tile / tiles_of_group : 0, first_bin = group << shift;
    u32 begin = (tile - group * tiles_of_group) * TILE, end = SECOND ? groups.length_of(group) : batch.size;
    if (begin >= end) continue;
    auto bin_of = [&](const R& record) {
      u32 region = partition.region_of(T::tag_of_code(record.code(), seed));
      return SECOND ? region - first_bin : region >> shift;
    };

    // All loads come before any use, so that they are in flight together.
    u32 length = min(end - begin, TILE), places[ITEMS], masked_out = 0;
    R records[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      u32 i = begin + min(k * THREADS + threadIdx.x, length - 1);
      if (SECOND) records[k] = groups.as<R>().load(group * groups.room + i);
      else records[k] = R::of(T::word_of(batch[i], 0), R::HAS_VALUE ? arguments.values[i] : 0, i);
    }
    if (!SECOND && mask) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) masked_out |= u32(!mask[begin + min(k * THREADS + threadIdx.x, length - 1)]) << k;
    }
#pragma unroll
    for (int b = 0; b < BINS; ++b) starts[b * THREADS + threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      if (!SECOND) records[k] = R::of(T::code_of(records[k].code(), seed), records[k].value(), records[k].position());
      u64 tag = T::tag_of_code(records[k].code(), seed);
      u32 bin = bin_of(records[k]);
      bool live = k * THREADS + threadIdx.x < length && !(masked_out >> k & 1);
      if (!SECOND && !T::COMPACT && Slots::is_spare(tag)) partition.job->any_left = 1, live = false;
      places[k] = live ? bin << 16 | atomicAdd(starts + bin, 1u) : DROPPED;
    }
    __syncthreads();

    u32 runs[BINS], sum = 0;
#pragma unroll
    for (int b = 0; b < BINS; ++b) {
      u32 bin = b * THREADS + threadIdx.x, count = starts[bin];
      runs[b] = count ? atomicAdd(to.cursors + first_bin + bin, count) : 0;
      starts[bin] = sum, sum += count;
    }
    Scanned<u32> scanned = block_scan(sum, partial);
#pragma unroll
    for (int b = 0; b < BINS; ++b) starts[b * THREADS + threadIdx.x] += scanned.before;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; ++k)
      if (places[k] != DROPPED) staged.store(starts[places[k] >> 16] + (places[k] & 0xffff), records[k]);
#pragma unroll
    for (int b = 0; b < BINS; ++b) offsets[b * THREADS + threadIdx.x] = runs[b] - starts[b * THREADS + threadIdx.x];
    __syncthreads();

    bool overflows = false;
#pragma unroll 4
    for (u32 j = threadIdx.x; j < scanned.total; j += THREADS) {
      R record = staged.load(j);
      u32 bin = bin_of(record), at = offsets[bin] + j;
      if (at < room) to.as<R>().store(u64(first_bin + bin) * room + at, record);
      overflows |= at >= room;
    }
    if (overflows) partition.job->any_left = 1;
  }
}

}  // namespace ks::hashing
