// Rehashing: moves the entries of a table into slots of another size, one region at a time in shared memory.
#pragma once
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

struct SeedArguments { KS_FIELDS(hashing, SeedArguments) };
template <class Slots> struct RehashArguments { KS_FIELDS(hashing, RehashArguments) };

__global__ void set_seed(const SeedArguments arguments) { arguments.header->seed = arguments.seed; }

// Each block builds one region of `to` and writes it once. Regions divide the tags in rising order, so its entries are
// in a few neighbouring regions of `from`. Only the bits of `kept` survive in a payload.
template <class Slots, bool FROZEN>
__global__ void __launch_bounds__(REHASH_THREADS) rehash(const RehashArguments<Slots> arguments) {
  const Slots from = arguments.old_slots, to = arguments.slots;
  const Header* old = arguments.old_header;
  const u64 kept = arguments.kept;
  static_assert(REGION % REHASH_THREADS == 0 && SPARE_SLOTS <= REHASH_THREADS);
  constexpr int EACH = REGION / REHASH_THREADS;
  __shared__ Slot built[REGION];
  __shared__ u32 arrivals[REGION / 2], filters[REGION];
  for (int slot = threadIdx.x; slot < REGION; slot += REHASH_THREADS)
    built[slot] = {0, 0}, arrivals[slot / 2] = filters[slot] = 0;
  __syncthreads();

  u64 region = blockIdx.x;
  u32 first = u32(region * from.regions / to.regions), last = u32(((region + 1) * from.regions - 1) / to.regions);
  for (u32 source = first; source <= last; ++source) {
    Slot entries[EACH];
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      u32 slot = threadIdx.x + k * REHASH_THREADS;
      entries[k] = slot <= from.last_in_region ? Slot(from.at[i64(source) * REGION + slot]) : Slot{0, 0};
    }
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      u64 tag = from.whole_tag(source, entries[k].tag);
      if (!entries[k].tag || to.region_of(tag) != region) continue;
      u32 home = to.home_in_region(tag), bucket = home, turn;
      for (int probed = 0; (turn = atomicAdd(arrivals + bucket / 2, 1u)) >= Slots::BUCKET; ++probed)
        bucket = to.template next_bucket<FROZEN>(bucket, probed);
      built[bucket + turn] = {tag & to.tag_bits, entries[k].payload & kept};
      if (bucket != home) atomicOr(filters + home + to.filter_half(tag), u32(to.filter_bit(tag) >> 32));
    }
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot <= to.last_in_region; slot += REHASH_THREADS)
    to.at[region * REGION + slot] = {built[slot].tag | u64(filters[slot]) << 32, built[slot].payload};

  if (region == 0 && threadIdx.x < SPARE_SLOTS) {
    Slot spare = from.at[from.size + threadIdx.x];
    to.at[to.size + threadIdx.x] = {spare.tag, spare.payload & kept};
    if (threadIdx.x == 0) *arguments.header = {old->count, old->seed, old->overflowed, 0, 0};
  }
}

}  // namespace ks::hashing
