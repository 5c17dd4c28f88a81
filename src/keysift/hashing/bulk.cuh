// Inserts a batch that is long beside its table without random access to memory: `begin_bulk`, two passes of `spread`
// that sort (tag, payload) records by region, then `build`, which reads and writes each region once.
//
// It serves the reductions of records that need no order: SUM of 4 or 8 bytes, and LAST where the payload holds the
// mark. So a record that finds its bin full simply goes to the table at once.
#pragma once
#include "hashing/insert.cuh"

// What `begin_bulk` leaves for the other kernels.
struct Job {
  u64 chosen;   // Zero if `begin_bulk` did the whole insert itself.
  u64 touched;  // Zero while the table is empty.
  const u8* mask;
  Call call;
};

// Bins of records, each `room` long. A cursor counts the records that were meant for its bin.
struct Bins {
  Slot* records;
  u32* cursors;
  i64 count, room;
};

// Whether a sample of the batch is mostly unmasked and nearly free of repeats. If not, inserting directly is cheaper:
// frequent keys stay in the caches. All blocks take the same sample, and count the same distinct fingerprints in it.
template <class T> __device__ __forceinline__ bool suits_bulk(const Call& call, const typename T::Batch& batch) {
  constexpr int SAMPLES = 2 * THREADS, SIZE = 2 * SAMPLES;
  __shared__ u32 seen[SIZE];
  for (int entry = threadIdx.x; entry < SIZE; entry += THREADS) seen[entry] = 0;
  __syncthreads();
  int active = 0, distinct = 0;
#pragma unroll
  for (int sample = threadIdx.x; sample < SAMPLES; sample += THREADS) {
    i64 stride = batch.size / SAMPLES, i = sample * stride + __umulhi(u32(mix(sample)), u32(stride));
    u32 print = u32(T::tag_of(batch[i], call.seed) >> 32) | 1u << 31, entry = print, other = print;
    if (batch.has(i))
      while ((other = atomicCAS(seen + entry++ % SIZE, 0u, print)) && other != print) {}
    active += __syncthreads_count(batch.has(i));
    distinct += __syncthreads_count(!other);
  }
  return active >= SAMPLES * 3 / 4 && active - distinct <= SAMPLES / 64;
}

// The cursors of both passes are one array.
template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE)
    begin_bulk(T table, typename T::Batch batch, Scratch scratch, Source<typename T::Value> values, Job* job,
               u32* cursors, i64 bins) {
  Call call = begin_call(table, batch.size, scratch);
  batch = admit(table, call, batch, scratch);
  bool chosen = suits_bulk<T>(call, batch);
  if (thread_in_grid() == 0) *job = {chosen, call.count > 0, batch.mask, call};
  if (chosen) for_each(bins, [&](i64 bin) { cursors[bin] = 0; });
  else insert_directly<REDUCE>(table, call, batch, values, nullptr, scratch);
}

// Takes a record straight to the table. Says whether its key was new.
template <class T, Reduce REDUCE> __device__ __noinline__ bool bypass(Slots slots, Job* job, Slot record) {
  using V = typename T::ValueType;
  Claimed claimed = slots.claim(record.tag, 0);
  u64* payload = &slots.at[claimed.slot].payload;
  if constexpr (REDUCE == LAST) raise_to(payload, record.payload);
  else Adder<V>::add_to_table(reinterpret_cast<Bits<V>*>(payload), bit_cast<V>(Bits<V>(record.payload)));
  if (claimed.fresh && !Slots::is_spare(record.tag)) job->touched = 1;
  return claimed.fresh;
}

constexpr int MOST_BINS = 2 * THREADS;

// The first pass sorts the batch into groups of `2^shift` regions; the second sorts each group into its regions. A block
// orders a tile by bin in shared memory, and reserves a run in each bin through its cursor.
template <class T, Reduce REDUCE, int ITEMS, bool SECOND>
__global__ void __launch_bounds__(THREADS, ITEMS > 4 ? 2 : BLOCKS_AT_ONCE)
    spread(T table, typename T::Batch batch, Source<typename T::Value> values, Job* job, Bins groups, Bins regions,
           i64 shift) {
  constexpr int TILE = ITEMS * THREADS;
  __shared__ u32 starts[MOST_BINS], offsets[MOST_BINS], partial[WARP];
  Slot* staged = dynamic_shared<Slot>();
  await_previous_kernel();
  if (!job->chosen) return;
  Call call = job->call;
  batch.mask = job->mask;
  const Bins& to = SECOND ? regions : groups;
  auto bin_of = [&](u64 tag) {
    u32 region = table.slots.region_of(tag);
    return SECOND ? region & ((1 << u32(shift)) - 1) : region >> u32(shift);
  };

  u32 added = 0, tiles_of_group = ceil_div<i64>(SECOND ? groups.room : batch.size, TILE);
  for (u32 tile = blockIdx.x; tile < (SECOND ? groups.count : 1) * tiles_of_group; tile += gridDim.x) {
    u32 group = SECOND ? tile / tiles_of_group : 0, first_bin = group << shift;
    i64 begin = i64(tile - group * tiles_of_group) * TILE;
    i64 end = SECOND ? min(i64(groups.cursors[group]), groups.room) : batch.size;
    if (begin >= end) continue;

    Slot records[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      i64 i = min(begin + k * THREADS + threadIdx.x, end - 1);
      u64 mark = REDUCE == LAST ? mark_for<LAST>(call, i, end) : 0;
      if (SECOND) records[k] = groups.records[group * groups.room + i];
      else records[k] = {T::tag_of(batch[i], call.seed), mark << 32 | values[i]};
    }
    starts[threadIdx.x] = starts[THREADS + threadIdx.x] = 0;
    __syncthreads();
    u32 ranks[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      i64 i = begin + k * THREADS + threadIdx.x;
      ranks[k] = i < end && (SECOND || batch.has(i)) ? atomicAdd(starts + bin_of(records[k].tag), 1u) : TILE;
    }
    __syncthreads();

    u32 low = starts[threadIdx.x], high = starts[THREADS + threadIdx.x];
    u32 low_run = low ? atomicAdd(to.cursors + first_bin + threadIdx.x, low) : 0;
    u32 high_run = high ? atomicAdd(to.cursors + first_bin + THREADS + threadIdx.x, high) : 0;
    Scanned<u32> scanned = block_scan(low + high, partial);
    starts[threadIdx.x] = scanned.before, starts[THREADS + threadIdx.x] = scanned.before + low;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; ++k)
      if (ranks[k] < TILE) staged[starts[bin_of(records[k].tag)] + ranks[k]] = records[k];
    offsets[threadIdx.x] = low_run - scanned.before, offsets[THREADS + threadIdx.x] = high_run - scanned.before - low;
    __syncthreads();

    for (u32 j = threadIdx.x; j < scanned.total; j += THREADS) {
      Slot record = staged[j];
      u32 bin = bin_of(record.tag), at = offsets[bin] + j;
      if (at < to.room) to.records[(first_bin + bin) * to.room + at] = record;
      else added += bypass<T, REDUCE>(table.slots, job, record);
    }
  }
  add_up(&table.header->count, added);
}

// A block owns a region at a time. The spare slots belong to none.
template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(Region::THREADS) build(T table, Job* job, Bins regions) {
  using V = typename T::ValueType;
  constexpr int AHEAD = 3;
  __shared__ Region built;
  await_previous_kernel();
  if (!job->chosen) return;
  bool touched = job->touched;
  u32 added = 0;
  for (i64 region = blockIdx.x; region < regions.count; region += gridDim.x) {
    u32 length = min(i64(regions.cursors[region]), regions.room);
    Slot old[Region::EACH], ahead[AHEAD];
#pragma unroll
    for (int k = 0; k < Region::EACH; ++k)
      old[k] = touched ? table.slots.at[region * REGION + k * Region::THREADS + threadIdx.x] : Slot{0, 0};
    const Slot* records = regions.records + region * regions.room;
    auto load_from = [&](u32 start) {
#pragma unroll
      for (int k = 0; k < AHEAD; ++k)
        if (u32 j = start + k * Region::THREADS + threadIdx.x; j < length) ahead[k] = records[j];
    };
    load_from(0);
#pragma unroll
    for (int k = 0; k < Region::EACH; ++k) {
      built.tags[k * Region::THREADS + threadIdx.x] = old[k].tag;
      built.payloads[k * Region::THREADS + threadIdx.x] = old[k].payload;
    }
    __syncthreads();
    for (u32 start = 0; start < length; load_from(start += AHEAD * Region::THREADS)) {
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        bool live = start + k * Region::THREADS + threadIdx.x < length;
        if (live && Slots::is_spare(ahead[k].tag)) {
          added += bypass<T, REDUCE>(table.slots, job, ahead[k]);
        } else if (live) {
          Claimed claimed = built.claim<false>(table.slots, ahead[k].tag);
          u64* payload = built.payloads + claimed.slot;
          if constexpr (REDUCE == LAST) atomicMax(payload, ahead[k].payload);
          else atomicAdd(reinterpret_cast<V*>(payload), bit_cast<V>(Bits<V>(ahead[k].payload)));
          added += claimed.fresh;
        }
        __syncwarp();
      }
    }
    __syncthreads();
    built.store(table.slots, region);
  }
  add_up(&table.header->count, added);
}
