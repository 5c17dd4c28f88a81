// Radix-partitioned hash build, for a batch that is long beside its table. It makes no random access to memory: after
// `begin_bulk` and `radix_partition`, a block reads each region once, changes it in shared memory and writes it back.
// `finish_bulk` then does directly what is left over, which is everything if the batch turns out not to suit.
#pragma once
#include "hashing/cuda/erase.cuh"
#include "hashing/cuda/insert.cuh"
#include "hashing/cuda/region.cuh"

namespace ks::hashing {

template <class T> struct BulkArguments { KS_FIELDS(hashing, BulkArguments) };

// Says whether few keys of the batch repeat or are in the table, since each of those costs an indexer's bulk path a
// random write. Among 8 sqrt(n) keys, 32 pairs are equal for each repeat of the average key. The whole grid calls.
template <class T>
__device__ __forceinline__ bool is_mostly_new(const T& table, const Call& call, const typename T::Batch& batch,
                                              const Scratch& scratch) {
  u32 samples = 8 * sqrtf(batch.size), stride = batch.size / samples, size = 2 * samples, pairs = 0, known = 0;
  u64* seen = reinterpret_cast<u64*>(scratch.seen);
  grid_stride(size, [&](i64 entry) { seen[entry] = 0; });
  call.sync();
  grid_stride(samples, [&](i64 sample) {
    i64 i = sample * stride + __umulhi(u32(mix(sample)), stride);
    u64 tag = T::tag_of(batch[i], call.seed), other;
    u32 entry = __umulhi(u32(tag), size);
    while ((other = atomicCAS(seen + entry++ % size, 0ull, tag)) && other != tag) {}
    pairs += other != 0, known += call.count && table.find(batch[i], tag).slot != NONE;
  });
  add_block_sum(&scratch.tallies->repeated, pairs);
  add_block_sum(&scratch.tallies->known, known);
  call.sync();
  return scratch.tallies->repeated <= 20 && scratch.tallies->known <= samples / 4;
}

// A table that fits in the L2 cache is built `only_if_empty`: updating it directly costs less than a pass over it.
template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    begin_bulk(const __grid_constant__ BulkArguments<T> arguments) {
  const Partition& partition = arguments.partition;
  Call call = begin_call(arguments.table, arguments.batch, arguments.scratch);
  const auto batch = enforce_capacity(arguments.table, call, arguments.batch, arguments.scratch);
  grid_stride(partition.groups.size + partition.regions.size, [&](i64 bin) { partition.groups.cursors[bin] = 0; });
  if (T::VALUES && blockIdx.x > 0) return;
  bool chosen = !(arguments.only_if_empty && call.count) && suits_bulk<T, THREADS>(batch, call.seed);
  if (!T::VALUES && chosen) chosen = is_mostly_new(arguments.table, call, batch, arguments.scratch);
  if (thread_in_grid() == 0) *partition.job = {chosen, false, batch.mask, call};
}

// Long records need more registers, and so do codes that are not yet hashed.
template <class T, class R>
constexpr int BUILDS_PER_SM = MAX_THREADS_PER_SM / BUILDERS * (R::WORDS > 4 || (T::SHORT && !T::COMPACT) ? 3 : 4) / 4;

// A record that takes its slot stores its value. Those that find their key follow after a barrier: they add their
// values by atomics, or stand for election through the marks. 16-bit floats all add up in the marks, as float32.
template <class T, class R, Reduce REDUCE>
__global__ void __launch_bounds__(BUILDERS, BUILDS_PER_SM<T, R>)
    build_regions(const __grid_constant__ BulkArguments<T> arguments) {
  using V = typename T::ValueType;
  using Value = typename T::Value;
  constexpr bool HALVES = REDUCE == SUM && is_half<V>;
  constexpr u64 KEPT = Value(~0ull), ADDED_TO = 1 << 16;
  constexpr u32 NEGATIVE_ZERO = 1u << 31, FIRST_MARK = HALVES ? NEGATIVE_ZERO : REDUCE == FIRST ? ~0u : 0;
  __shared__ Region<T> built;
  const auto& slots = arguments.table.slots;
  const Job* job = arguments.partition.job;
  pdl_wait();
  pdl_launch_dependents();
  if (!job->chosen) return;
  const u64 seed = job->call.seed;
  u32 added = 0;
  auto mark_of = [](const R& record) { return REDUCE == LAST ? record.position() + 1 : ~record.position() - 1; };

  auto load = [&](u32 region) { built.load(slots, region, !job->call.count, KEPT, FIRST_MARK); };
  auto claim = [&](const R& record, bool live) {
    Claimed claimed = built.claim(slots, T::tag_of_code(record.code(), seed), live);
    int slot = claimed.slot;
    added += claimed.fresh;
    if (!claimed.fresh || HALVES) return slot;
    Value value = record.value();
    built.payloads[slot] = REDUCE == SUM && value == SIGN_BIT<V> ? 0 : value;  // A sum starts from 0.0.
    if (REDUCE != SUM) built.marks[slot] = mark_of(record);
    return int(NONE);
  };
  auto reduce = [&](auto for_each) {
    for_each([&](const R& record, int slot) {
      if constexpr (HALVES) {
        atomicAdd(reinterpret_cast<f32*>(built.marks + slot), widen<V>(record.value()));
        atomicOr(reinterpret_cast<u32*>(built.payloads + slot), u32(ADDED_TO));
      } else if constexpr (REDUCE == SUM) {
        using Partial = typename Adding<V>::Partial;
        atomicAdd(reinterpret_cast<Partial*>(built.payloads + slot), Adding<V>::partial_of(record.value()));
      } else {
        atomicMax(built.marks + slot, mark_of(record));
      }
    });
    if constexpr (REDUCE != SUM) {
      __syncthreads();
      for_each([&](const R& record, int slot) {
        if (built.marks[slot] == mark_of(record)) built.payloads[slot] = record.value();
      });
    }
  };
  auto store = [&](i64 region) {
    for_own_slots([&](int slot, int) {
      u64 payload = built.payloads[slot];
      if constexpr (HALVES) {
        if (payload & ADDED_TO) payload = narrow<V>(widen<V>(payload) + bit_cast<f32>(built.marks[slot]));
      }
      slots.at[region * REGION + slot] = {built.tags[slot], payload & KEPT};
    });
  };
  for_each_region<R>(arguments.partition.regions, load, claim, reduce, store);
  add_block_sum(&arguments.table.header->count, added);
}

// Marks the entries that a region's records name, and builds the region anew from the others.
template <class T, class R>
__global__ void __launch_bounds__(BUILDERS, BUILDS_PER_SM<T, R>)
    erase_regions(const __grid_constant__ BulkArguments<T> arguments) {
  __shared__ Region<T> built;
  __shared__ u32 partial[WARP];
  const auto& slots = arguments.table.slots;
  pdl_wait();
  pdl_launch_dependents();
  if (!arguments.partition.job->chosen) return;
  const u64 seed = arguments.partition.job->call.seed;
  u32 erased = 0;

  auto load = [&](u32 region) { built.load(slots, region, false, ~0ull, 0); };
  auto doom = [&](const R& record, bool live) {
    if (live) built.marks[built.find(slots, T::tag_of_code(record.code(), seed))] = 1;
    return int(NONE);
  };
  auto rebuild = [&](i64 region) {
    Slot kept[REGION / BUILDERS];
    for_own_slots([&](int slot, int k) {
      erased += built.marks[slot] && built.tags[slot];
      kept[k] = {built.marks[slot] ? 0 : built.tags[slot], built.payloads[slot]};
      built.tags[slot] = built.payloads[slot] = 0;
    });
    __syncthreads();
    for_own_slots([&](int, int k) {
      Claimed claimed = built.claim(slots, kept[k].tag, kept[k].tag);
      if (claimed.fresh) built.payloads[claimed.slot] = kept[k].payload;
    });
    __syncthreads();
    built.store(slots, region);
  };
  for_each_region<R>(arguments.partition.regions, load, doom, [](auto) {}, rebuild);
  erased = block_reduce(erased, 0u, Plus(), partial);
  if (threadIdx.x == 0 && erased) atomicAdd(&arguments.table.header->count, -u64(erased));
}

// Does what `claim_rows` does, with two differences. First occurrences get nothing in `where`, and the bits of `firsts`
// are flipped for all other positions instead.
template <class T, class R>
__global__ void __launch_bounds__(BUILDERS, BUILDS_PER_SM<T, R>)
    claim_regions(const __grid_constant__ BulkArguments<T> arguments) {
  __shared__ Region<T> built;
  const Slots& slots = arguments.table.slots;
  const Scratch& scratch = arguments.scratch;
  pdl_wait();
  pdl_launch_dependents();
  if (!arguments.partition.job->chosen) return;
  const Call call = arguments.partition.job->call;
  u32 added = 0;

  auto load = [&](u32 region) { built.load(slots, region, !call.count, ~0ull, 0); };
  auto claim = [&](const R& record, bool live) {
    Claimed claimed = built.claim(slots, T::tag_of_code(record.code(), call.seed), live);
    if (claimed.fresh) built.payloads[claimed.slot] = payload_of_row(call.count + record.position()), ++added;
    return int(claimed.fresh ? NONE : claimed.slot);
  };
  auto elect = [&](auto for_each) {
    for_each([&](const R& record, int slot) {
      u64 mine = payload_of_row(call.count + record.position()), rival = atomicMax(built.payloads + slot, mine);
      i64 row = row_of_payload(rival), loser = row_of_payload(min(mine, rival)) - call.count;
      i64 winner = row_of_payload(max(mine, rival)) - call.count;
      scratch.where[loser] = row < call.count ? row : following(winner);
      if (rival < mine) scratch.links[loser] = winner;
      red_xor(scratch.firsts + loser / WARP, 1u << loser % WARP);
    });
  };
  for_each_region<R>(arguments.partition.regions, load, claim, elect, [&](u32 region) { built.store(slots, region); });
  add_block_sum(&scratch.tallies->added, added);
}

template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    finish_bulk(const __grid_constant__ BulkArguments<T> arguments) {
  const auto& table = arguments.table;
  pdl_wait();
  pdl_launch_dependents();
  const Job job = *arguments.partition.job;
  const auto& scratch = arguments.scratch;
  if (REDUCE != ASSIGN_IDS && job.chosen && !job.any_left) return;
  Call call = job.call;
  typename T::Batch batch = {arguments.batch.keys, job.mask, arguments.batch.size};
  if (job.chosen) {
    call.count = table.header->count;
    grid_stride_by_warp(0, batch.size, [&](i64 i, bool live) {
      bool given = live && batch.has(i);
      bool left = given && job.any_left && arguments.partition.has_left(T::tag_of(batch[i], call.seed));
      if (live && job.any_left) arguments.left[i] = left;
      if constexpr (REDUCE == ASSIGN_IDS) {
        if (live && !given) scratch.where[i] = NONE;
        u32 word = __ballot_sync(ALL_LANES, given && !left);
        if (lane_index() == 0) red_xor(scratch.firsts + i / WARP, word);
      }
    });
    call.sync();
    batch.mask = arguments.left;
  }
  if constexpr (REDUCE == ASSIGN_IDS) {
    if (!job.chosen || job.any_left) claim_rows(table, call, batch, scratch, job.chosen);
    write_ids(table, call, batch, scratch, arguments.ids, arguments.is_new, job.chosen);
  } else if constexpr (REDUCE == ERASE) {
    erase_directly(table, call, batch, scratch);
  } else {
    insert_directly<REDUCE>(table, call, batch, arguments.values, nullptr, scratch);
  }
}

}  // namespace ks::hashing
