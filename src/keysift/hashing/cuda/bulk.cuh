// Radix-partitioned hash build, for a batch that is long beside its table. It makes no random access to memory: after
// `begin_bulk`, two passes of `radix_partition` sort (tag, payload) records by region, and `build` reads and writes
// each region once.
//
// It serves the reductions of records that need no order: SUM of 4 or 8 bytes, and LAST where the payload holds the
// mark. So a record that finds its bin full simply goes to the table at once. So does one for a spare slot, which
// belongs to no region; the second pass drops it.
#pragma once
#include "hashing/cuda/insert.cuh"

namespace ks::hashing {

// `begin_bulk` leaves this for the other kernels.
struct Job {
  u64 chosen;   // It is zero if `begin_bulk` did the whole insert itself.
  u64 touched;  // It is zero while the table is empty.
  const u8* mask;
  Call call;
};
static_assert(sizeof(Job) <= RECORD_BYTES);

struct Bins { KS_FIELDS(hashing, Bins) };
template <class T> struct BulkArguments { KS_FIELDS(hashing, BulkArguments) };
template <class T> struct BuildArguments { KS_FIELDS(hashing, BuildArguments) };

// Says whether a sample of the batch is mostly unmasked, nearly free of repeats, and not in runs. If not, inserting
// directly is cheaper, since keys come back while they are cached. All blocks take the same sample, and so agree.
template <class T> __device__ __forceinline__ bool suits_bulk(const Call& call, const typename T::Batch& batch) {
  constexpr int SIZE = 4 * THREADS;
  __shared__ u32 seen[SIZE];
  i64 stride = (batch.size - 1) / THREADS, i = threadIdx.x * stride + __umulhi(u32(mix(threadIdx.x)), u32(stride));
  u32 print = u32(T::tag_of(batch[i], call.seed) >> 32) | 1u << 31, entry = print, other = 0;
  bool active = batch.has(i), in_run = T::same_key(batch[i], batch[i + 1]);
  for (int k = threadIdx.x; k < SIZE; k += THREADS) seen[k] = 0;
  if (__syncthreads_count(active && !in_run) < THREADS * 2 / 3) return false;
  if (active)
    while ((other = atomicCAS(seen + entry++ % SIZE, 0u, print)) && other != print) {}
  return __syncthreads_count(other != 0) <= THREADS / 64;
}

// Chooses between the bulk path and a direct insert. A table that fits in the L2 cache is built only from empty:
// updating it directly costs less than reading and writing all of it.
template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    begin_bulk(const __grid_constant__ BulkArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& scratch = arguments.scratch;
  const auto& values = arguments.values;
  Call call = begin_call(table, arguments.batch.size, scratch);
  const auto batch = enforce_capacity(table, call, arguments.batch, scratch);
  bool chosen = !(arguments.fits_in_cache && call.count) && suits_bulk<T>(call, batch);
  if (chosen) pdl_launch_dependents();
  if (thread_in_grid() == 0) *arguments.job = {chosen, call.count > 0, batch.mask, call};
  if (chosen) grid_stride(arguments.bins, [&](i64 bin) { arguments.groups.cursors[bin] = 0; });
  else insert_directly<REDUCE>(table, call, batch, values, nullptr, scratch);
}

// Takes a record straight to the table, and says whether its key was new.
template <class T, Reduce REDUCE> __device__ __noinline__ bool bypass(Slots slots, Job* job, Slot record) {
  using V = typename T::ValueType;
  Claimed claimed = slots.claim(record.tag, 0);
  u64* payload = &slots.at[claimed.slot].payload;
  if constexpr (REDUCE == LAST) raise_to(payload, record.payload);
  else Adder<V>::add_to_table(reinterpret_cast<Bits<V>*>(payload), bit_cast<V>(Bits<V>(record.payload)));
  if (claimed.fresh && !Slots::is_spare(record.tag)) job->touched = 1;
  return claimed.fresh;
}

// The first pass sorts the batch into groups of `2^shift` regions; the second sorts each group into its regions. A
// block orders a tile by bin in shared memory, and reserves a run in each bin through its cursor. Each thread holds
// ITEMS records and looks after BINS bins.
template <class T, Reduce REDUCE, int ITEMS, int BINS, bool SECOND>
__global__ void __launch_bounds__(THREADS, 2) radix_partition(const __grid_constant__ BulkArguments<T> arguments) {
  const auto& table = arguments.table;
  auto batch = arguments.batch;
  const auto& values = arguments.values;
  const Bins groups = arguments.groups, to = SECOND ? arguments.regions : groups;
  const i64 shift = arguments.shift;
  Job* job = arguments.job;
  constexpr int TILE = ITEMS * THREADS;
  __shared__ u32 starts[BINS * THREADS], offsets[BINS * THREADS], partial[WARP];
  Slot* staged = dynamic_shared<Slot>();
  pdl_wait();
  pdl_launch_dependents();
  if (!job->chosen) return;
  Call call = job->call;
  batch.mask = job->mask;
  auto bin_of = [&](u64 tag) {
    u32 region = table.slots.region_of(tag);
    return SECOND ? region & ((1 << u32(shift)) - 1) : region >> u32(shift);
  };

  u32 added = 0, tiles_of_group = ceil_div<i64>(SECOND ? groups.room : batch.size, TILE);
  for (u32 tile = blockIdx.x; tile < (SECOND ? groups.size : 1) * tiles_of_group; tile += gridDim.x) {
    u32 group = SECOND ? tile / tiles_of_group : 0, first_bin = group << shift;
    i64 begin = i64(tile - group * tiles_of_group) * TILE;
    i64 end = SECOND ? min(i64(groups.cursors[group]), groups.room) : batch.size;
    if (begin >= end) continue;

    // All loads come before any use, so that they are in flight together.
    u32 length = min(end - begin, i64(TILE)), ranks[ITEMS], masked_out = 0;
    Slot records[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      i64 i = begin + min(k * THREADS + threadIdx.x, length - 1);
      if (SECOND) records[k] = groups.records[group * groups.room + i];
      else records[k] = {T::word_of(batch[i], 0), values[i]};
    }
    if (!SECOND && batch.mask) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        masked_out |= u32(!batch.mask[begin + min(k * THREADS + threadIdx.x, length - 1)]) << k;
    }
#pragma unroll
    for (int b = 0; b < BINS; ++b) starts[b * THREADS + threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      u32 j = k * THREADS + threadIdx.x;
      if (!SECOND) records[k].tag = mix(records[k].tag ^ call.seed);
      if (!SECOND && REDUCE == LAST) records[k].payload |= u64(mark_for<LAST>(call, begin + j, end)) << 32;
      bool live = j < length && (SECOND ? !Slots::is_spare(records[k].tag) : !(masked_out >> k & 1));
      ranks[k] = live ? atomicAdd(starts + bin_of(records[k].tag), 1u) : TILE;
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
      if (ranks[k] < TILE) staged[starts[bin_of(records[k].tag)] + ranks[k]] = records[k];
#pragma unroll
    for (int b = 0; b < BINS; ++b) offsets[b * THREADS + threadIdx.x] = runs[b] - starts[b * THREADS + threadIdx.x];
    __syncthreads();

    for (u32 j = threadIdx.x; j < scanned.total; j += THREADS) {
      Slot record = staged[j];
      u32 bin = bin_of(record.tag), at = offsets[bin] + j;
      if (at < to.room) to.records[(first_bin + bin) * to.room + at] = record;
      if (at >= to.room || (!SECOND && Slots::is_spare(record.tag)))
        added += bypass<T, REDUCE>(table.slots, job, record);
    }
  }
  add_block_sum(&table.header->count, added);
}

// A block owns a region at a time, and inserts into it in shared memory as `Slots::claim` does. A record that took its
// slot stores its payload; those that found their key follow after a barrier, by atomics.
template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(BUILDERS, MAX_THREADS_PER_SM / BUILDERS) build(const BuildArguments<T> arguments) {
  const auto table = arguments.table;
  const Bins regions = arguments.regions;
  const Job* job = arguments.job;
  static_assert(REGION % BUILDERS == 0);
  using V = typename T::ValueType;
  constexpr int EACH = REGION / BUILDERS, AHEAD = BUILD_AHEAD;
  __shared__ u64 tags[REGION], payloads[REGION];
  const Slots& slots = table.slots;
  pdl_wait();
  if (!job->chosen) return;
  bool touched = job->touched;
  u32 added = 0;

  // Returns the slot if the key was there already.
  auto claim = [&](Slot record) {
    u32 home = u32(record.tag) & (REGION - 2), slot = home;
    u64 wanted = record.tag & slots.tag_bits;
    for (int probed = 0;; slot = (slot + 1) % REGION) {
      u64 seen = *static_cast<volatile u64*>(tags + slot);
      if (!seen) seen = atomicCAS(tags + slot, 0ull, wanted);
      if (!seen) break;
      if ((seen & slots.tag_bits) == wanted) return int(slot);
      if (++probed == REGION) __trap();
    }
    u32* filter = reinterpret_cast<u32*>(tags + home + slots.filter_half(wanted)) + 1;
    if (slot / 2 != home / 2) atomicOr(filter, u32(slots.filter_bit(wanted) >> 32));
    if constexpr (REDUCE == LAST) payloads[slot] = record.payload;
    else payloads[slot] = bit_cast<Bits<V>>(V(0) + bit_cast<V>(Bits<V>(record.payload)));  // A sum is never -0.0.
    ++added;
    return int(NONE);
  };

  for (i64 region = blockIdx.x; region < regions.size; region += gridDim.x) {
    Slot* own = slots.at + region * REGION + threadIdx.x;
    const Slot* records = regions.records + region * regions.room;
    u32 length = min(i64(regions.cursors[region]), regions.room);
    Slot ahead[AHEAD] = {};
    auto load_from = [&](u32 start) {
#pragma unroll
      for (int k = 0; k < AHEAD; ++k)
        if (u32 j = start + k * BUILDERS + threadIdx.x; j < length) ahead[k] = records[j];
    };
    load_from(0);
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      Slot old = touched ? own[k * BUILDERS] : Slot{0, 0};
      tags[k * BUILDERS + threadIdx.x] = old.tag, payloads[k * BUILDERS + threadIdx.x] = old.payload;
    }
    __syncthreads();
    for (u32 start = 0; start < length; load_from(start += AHEAD * BUILDERS)) {
      int found[AHEAD];
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        found[k] = start + k * BUILDERS + threadIdx.x < length ? claim(ahead[k]) : NONE;
        __syncwarp();
      }
      __syncthreads();
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        if (found[k] == NONE) continue;
        if constexpr (REDUCE == LAST) atomicMax(payloads + found[k], ahead[k].payload);
        else atomicAdd(reinterpret_cast<V*>(payloads + found[k]), bit_cast<V>(Bits<V>(ahead[k].payload)));
      }
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < EACH; ++k)
      own[k * BUILDERS] = {tags[k * BUILDERS + threadIdx.x], payloads[k * BUILDERS + threadIdx.x]};
  }
  add_block_sum(&table.header->count, added);
}

}  // namespace ks::hashing
