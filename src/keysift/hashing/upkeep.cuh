// Work on a whole table: starting, sizing, rebuilding and listing it.
#pragma once
#include "hashing/table.cuh"

__global__ void set_seed(Header* header, u64 seed) { header->seed = seed; }

// A HyperLogLog sketch of the keys that the table lacks, among those whose tags are zero in the bits of `sieve`.
// `registers` start as zeros.
constexpr int REGISTERS = 4096;

template <class T>
__global__ void __launch_bounds__(1024) sketch(T table, typename T::Batch batch, u64 sieve, u32* registers) {
  constexpr int AHEAD = 4;
  __shared__ u32 local[REGISTERS];
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x) local[r] = 0;
  __syncthreads();
  u64 seed = table.header->seed;
  for (i64 start = thread_in_grid(); start < batch.size; start += AHEAD * threads_in_grid()) {
    u64 tags[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) tags[k] = T::tag_of(batch[min(start + k * threads_in_grid(), batch.size - 1)], seed);
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      i64 i = start + k * threads_in_grid();
      u32 r = tags[k] >> 52, rank = __clz(u32(tags[k] >> 20)) + 1;
      if (tags[k] & sieve || i >= batch.size || rank <= *static_cast<volatile u32*>(local + r)) continue;
      if (batch.has(i) && table.find(batch[i], tags[k]).slot == NONE) atomicMax(local + r, rank);
    }
  }
  __syncthreads();
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x)
    if (local[r] > __ldcg(registers + r)) atomicMax(registers + r, local[r]);
}

// Each block builds one region of `to` in shared memory and writes it once. Regions divide the tags in rising order,
// so its entries are in a few neighbouring regions of `from`. Only the bits of `kept` survive in a payload.
constexpr int REBUILD_THREADS = 256;

template <bool FILTERED>
__global__ void __launch_bounds__(REBUILD_THREADS)
    rebuild(const Header* old_header, Slots from, Header* header, Slots to, u64 kept) {
  constexpr int EACH = REGION / REBUILD_THREADS;
  __shared__ Slot built[REGION];
  __shared__ u32 in_bucket[REGION / 2], filters[FILTERED ? REGION : 1];
  for (int slot = threadIdx.x; slot < REGION; slot += REBUILD_THREADS) {
    built[slot] = {0, 0};
    in_bucket[slot / 2] = 0;
    if (FILTERED) filters[slot] = 0;
  }
  __syncthreads();

  u64 region = blockIdx.x;
  u32 first = u32(region * from.regions / to.regions), last = u32(((region + 1) * from.regions - 1) / to.regions);
  for (u32 source = first; source <= last; ++source) {
    Slot entries[EACH];
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      u32 slot = threadIdx.x + k * REBUILD_THREADS;
      entries[k] = slot <= from.last_in_region ? from.at[i64(source) * REGION + slot] : Slot{0, 0};
    }
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      u64 tag = entries[k].tag;
      if (!tag || to.region_of(tag) != region) continue;
      u32 home = to.home_in_region(tag), bucket = home, turn;
      while ((turn = atomicAdd(in_bucket + bucket / 2, 1u)) > 1) bucket = (bucket + 2) & to.last_in_region;
      built[bucket + turn] = {tag, entries[k].payload & kept};
      if (FILTERED && bucket != home) atomicOr(filters + home + filter_half(tag), u32(filter_bit(tag) >> 32));
    }
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot <= to.last_in_region; slot += REBUILD_THREADS)
    to.at[region * REGION + slot] = {built[slot].tag, built[slot].payload | (FILTERED ? u64(filters[slot]) << 32 : 0)};

  if (region == 0 && threadIdx.x == 0) {
    *header = {old_header->count, old_header->seed, old_header->overflowed, 0, 0};
    to.at[to.size] = {from.at[from.size].tag, from.at[from.size].payload & kept};
    to.at[to.size + 1] = {0, 0};
  }
}

// The entries of a table without rows, in any order. `listed` starts as zero.
template <class T>
__global__ void __launch_bounds__(256)
    list_entries(T table, u64* listed, typename T::Key* keys, typename T::Value* values) {
  i64 slot = thread_in_grid();
  Slot entry = slot <= table.slots.size ? table.slots.at[slot] : Slot{0, 0};
  u32 taken = __ballot_sync(ALL_LANES, entry.tag != 0);
  u64 first = lane_index() == 0 && taken ? atomicAdd(listed, u64(__popc(taken))) : 0;
  i64 to = __shfl_sync(ALL_LANES, first, 0) + __popc(taken & lanes_below());
  if (!entry.tag) return;
  u64 word = unmix(slot == table.slots.size ? 0 : entry.tag) ^ table.header->seed;
  for (int k = 0; k < T::KEYS; ++k) keys[to * T::KEYS + k] = word >> 8 * sizeof(*keys) * k;
  values[to] = entry.payload;
}
