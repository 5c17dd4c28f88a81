// Work on a whole table: starting, sizing, rebuilding and listing it.
#pragma once
#include "hashing/table.cuh"
#include "cuda/include/collective.cuh"

__global__ void set_seed(Header* header, u64 seed) { header->seed = seed; }

// A HyperLogLog sketch of the keys that the table lacks. It starts as zeros. geometry.py gives the error.
struct Sketch {
  static constexpr int REGISTERS = 4096;
  u32 ranks[REGISTERS];
  u32 blocks_done;
};

// How many entries the table would hold with the batch: exactly `count + n` if that is within its capacity; else the
// complement of an estimate, which the last block to finish makes.
template <class T, class Index>
__global__ void __launch_bounds__(1024) foresee(T table, typename T::Batch batch, Sketch* sketch, Index* entries) {
  constexpr int AHEAD = 4, REGISTERS = Sketch::REGISTERS;
  __shared__ u32 local[REGISTERS];
  __shared__ f64 partial[WARP];
  i64 count = table.header->count, n = batch.size;
  if (count + n <= table.slots.size / 2) {
    if (thread_in_grid() == 0) *entries = count + n;
    return;
  }
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x) local[r] = 0;
  __syncthreads();
  u64 seed = table.header->seed, sample = 1 << min(19, 64 - __clzll(count / 8192));
  for (i64 start = thread_in_grid(); start - lane_index() < n; start += AHEAD * threads_in_grid()) {
    u64 tags[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) tags[k] = T::tag_of(batch[min(start + k * threads_in_grid(), n - 1)], seed);
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      i64 i = start + k * threads_in_grid();
      u32 r = tags[k] >> 52, rank = __clz(u32(tags[k] >> 20)) + 1;
      if (tags[k] >> 1 & (sample - 1) || i >= n || rank <= *static_cast<volatile u32*>(local + r)) continue;
      if (batch.has(i) && table.find(batch[i], tags[k]).slot == NONE) atomicMax(local + r, rank);
    }
    __syncwarp();
  }
  __syncthreads();
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x)
    if (local[r] && local[r] > __ldcg(sketch->ranks + r)) atomicMax(sketch->ranks + r, local[r]);
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&sketch->blocks_done, 1u) == gridDim.x - 1)) return;
  __threadfence();

  f64 sum = 0, unused = 0;
  for (int r = threadIdx.x; r < REGISTERS; r += blockDim.x) {
    u32 rank = __ldcg(sketch->ranks + r);
    sum += 1.0 / f64(1ull << rank), unused += rank == 0;
  }
  sum = block_reduce(sum, 0.0, Plus(), partial);
  __syncthreads();
  unused = block_reduce(unused, 0.0, Plus(), partial);
  f64 estimate = 0.7213 * REGISTERS * REGISTERS / sum;
  if (estimate < 2.5 * REGISTERS && unused > 0) estimate = REGISTERS * 0.693147 * log2f(f32(REGISTERS / unused));
  if (threadIdx.x == 0) *entries = ~(count + min(n, i64(estimate * sample) + 64));
}

// Each block builds one region of `to` and writes it once. Regions divide the tags in rising order, so its entries are
// in a few neighbouring regions of `from`. Only the bits of `kept` survive in a payload.
template <bool FROZEN>
__global__ void __launch_bounds__(256)
    rebuild(const Header* old_header, Slots from, Header* header, Slots to, u64 kept) {
  constexpr int EACH = REGION / 256;
  __shared__ Slot built[REGION];
  __shared__ u32 arrivals[REGION / 2], filters[REGION];
  for (int slot = threadIdx.x; slot < REGION; slot += 256) built[slot] = {0, 0}, arrivals[slot / 2] = filters[slot] = 0;
  __syncthreads();

  u64 region = blockIdx.x;
  u32 first = u32(region * from.regions / to.regions), last = u32(((region + 1) * from.regions - 1) / to.regions);
  for (u32 source = first; source <= last; ++source) {
    Slot entries[EACH];
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      u32 slot = threadIdx.x + k * 256;
      entries[k] = slot <= from.last_in_region ? from.at[i64(source) * REGION + slot] : Slot{0, 0};
    }
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      u64 tag = from.whole_tag(source, entries[k].tag);
      if (!entries[k].tag || to.region_of(tag) != region) continue;
      u32 home = to.home_in_region(tag), bucket = home, turn;
      for (int probed = 0; (turn = atomicAdd(arrivals + bucket / 2, 1u)) > 1; ++probed)
        bucket = to.next_bucket<FROZEN>(bucket, probed);
      built[bucket + turn] = {tag & to.tag_bits, entries[k].payload & kept};
      if (bucket != home) atomicOr(filters + home + to.filter_half(tag), u32(to.filter_bit(tag) >> 32));
    }
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot <= to.last_in_region; slot += 256)
    to.at[region * REGION + slot] = {built[slot].tag | u64(filters[slot]) << 32, built[slot].payload};

  if (region == 0 && threadIdx.x < SPARE_SLOTS) {
    Slot spare = from.at[from.size + threadIdx.x];
    to.at[to.size + threadIdx.x] = {spare.tag, spare.payload & kept};
    if (threadIdx.x == 0) *header = {old_header->count, old_header->seed, old_header->overflowed, 0, 0};
  }
}

// Lists keys that are their own tags, in any order, as ranks: integers that sort as the keys of element type K do.
// `listed` starts as zero.
template <class T, class K, class Rank>
__global__ void __launch_bounds__(256) list_ranks(T table, u64* listed, Rank* ranks) {
  i64 slot = thread_in_grid();
  Slot entry = slot < table.slots.size + SPARE_SLOTS ? table.slots.at[slot] : Slot{0, 0};
  u32 taken = __ballot_sync(ALL_LANES, entry.tag != 0);
  u64 first = lane_index() == 0 && taken ? atomicAdd(listed, u64(__popc(taken))) : 0;
  i64 to = __shfl_sync(ALL_LANES, first, 0) + __popc(taken & lanes_below());
  if (!entry.tag) return;
  i64 spare = slot - table.slots.size;
  u64 tag = spare >= 0 ? u64(spare / 2) << 60 : table.slots.whole_tag(slot / REGION, entry.tag);
  u64 word = unmix(tag) ^ table.header->seed;
  Rank rank = 0;
  for (int k = 0; k < T::KEYS; ++k)
    rank |= Rank(ordered<K>(word >> 8 * sizeof(K) * k)) << 8 * sizeof(K) * (T::KEYS - 1 - k);
  ranks[to] = rank;
}

// `keys` may be `ranks`, if they are as wide.
template <class T, class K, class Rank>
__global__ void __launch_bounds__(256) unrank(const Rank* ranks, i64 count, Bits<K>* keys) {
  i64 i = thread_in_grid();
  if (i >= count) return;
  Rank rank = ranks[i];
  for (int k = 0; k < T::KEYS; ++k)
    keys[i * T::KEYS + k] = canonical<K>(from_ordered<K>(rank >> 8 * sizeof(K) * (T::KEYS - 1 - k)));
}
