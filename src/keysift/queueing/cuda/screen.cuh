// The first step of a long push lists, for the radix sort, the entries that are unmasked and may stay in the queue.
//
// Each block counts those of its stretch of the batch, and after a grid barrier knows where its part of the list
// begins. If all fit in the queue, their records are stored at once and the list holds their slots. Otherwise it holds
// their rows, and `absorb` stores the records of those that stay.
#pragma once
#include "cuda/include/grid_sort.cuh"
#include "queueing/cuda/entries.cuh"

namespace ks::queueing {

constexpr int SELECT_BITS = 9, SELECT_PASSES = ceil_div(64, SELECT_BITS);
static_assert(1 << SELECT_BITS == LONG_THREADS, "a block has a thread for each digit");

// It describes some entries of the batch.
struct Survey {
  u64 ones, zeros;  // These bits are set, or clear, in some listed sort key.
  u32 listed, unmasked;
};

struct LongPushScratch {
  Contents contents;  // This is the header as it was before the push.
  u32 dropped[MAX_LEVELS];
  u32 histograms[SELECT_PASSES][LONG_THREADS];
  Survey surveys[LONG_MAX_BLOCKS];
};
static_assert(sizeof(LongPushScratch) <= LONG_SCRATCH_BYTES && LONG_MAX_BLOCKS <= LONG_THREADS);

template <class SortKey, int FIELDS> struct LongPushArguments {
  KS_FIELDS(queueing, LongPushArguments)
};

struct Or {
  template <class T> __device__ T operator()(T a, T b) const { return a | b; }
};

// Joins the surveys of a block's threads. The whole block calls.
template <class SortKey> __device__ __forceinline__ Survey join_surveys(Survey own) {
  __shared__ Survey of_warp[WARP];
  const auto join_lanes = [](Survey each) {
    return Survey{warp_reduce(SortKey(each.ones), Or()), warp_reduce(SortKey(each.zeros), Or()),
                  warp_reduce(each.listed, Plus()), warp_reduce(each.unmasked, Plus())};
  };
  own = join_lanes(own);
  __syncthreads();
  if (lane_index() == 0) of_warp[warp_index()] = own;
  __syncthreads();
  return join_lanes(lane_index() < LONG_THREADS / WARP ? of_warp[lane_index()] : Survey{});
}

// Reads a block's stretch of the batch. An entry is listed if it is unmasked and its sort key is at most `bound`.
template <class T, int FIELDS> struct Screen {
  using SortKey = SortKeyOf<T>;
  static constexpr int ITEMS = Arrivals::ITEMS;
  const LongPushArguments<SortKey, FIELDS>& batch;
  Stretch stretch;
  SortKey bound;
  bool closed;  // Nothing is listed.

  // Each warp reads consecutive rows of a tile. Bit i of a set stands for the item in row `row + WARP * i`.
  struct Items {
    SortKey sort_keys[ITEMS];
    u32 row, unmasked, listed;
  };

  __device__ __forceinline__ Items load(u32 first) const {
    Items items{{}, first + warp_index() * WARP * ITEMS + lane_index(), 0, 0};
    Bits<T> keys[ITEMS];
    u8 flags[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 row = items.row + WARP * i;
      keys[i] = row < stretch.end ? load_key<T>(batch.fields.arrays[0], row) : 0;
      flags[i] = row >= stretch.end ? 0 : batch.mask ? batch.mask[row] : 1;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      items.sort_keys[i] = sort_key_of<T>(keys[i], batch.queue.largest);
      items.unmasked |= (flags[i] != 0) << i;
      items.listed |= (flags[i] && !closed && items.sort_keys[i] <= bound) << i;
    }
    return items;
  }

  // Calls `visit(sort_key)` for this thread's listed entries, and returns how many of its entries are unmasked.
  template <class Visit> __device__ __forceinline__ u32 for_each_listed(Visit visit) const {
    u32 unmasked = 0;
    for (u32 first = stretch.begin; first < stretch.end; first += Arrivals::SIZE) {
      const Items items = load(first);
      unmasked += __popc(items.unmasked);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if (items.listed >> i & 1) visit(items.sort_keys[i]);
      }
    }
    return unmasked;
  }

  // Returns the survey of the whole batch, and in `earlier` how many entries the blocks before this one list.
  __device__ __forceinline__ Survey survey(u32& earlier, u32* scratch) const {
    SortKey ones = 0, zeros = 0;
    u32 listed = 0;
    const u32 unmasked = for_each_listed([&](SortKey sort_key) { ones |= sort_key, zeros |= ~sort_key, ++listed; });
    const Survey of_block = join_surveys<SortKey>({ones, zeros, listed, unmasked});
    if (threadIdx.x == 0) batch.scratch->surveys[blockIdx.x] = of_block;
    grid_sync(&batch.queue.header->barrier);
    const Survey other = threadIdx.x < gridDim.x ? batch.scratch->surveys[threadIdx.x] : Survey{};
    earlier = block_reduce(threadIdx.x < blockIdx.x ? other.listed : 0, 0u, Plus(), scratch);
    return join_surveys<SortKey>(other);
  }

  // Radix select: lowers the bound, a digit at a time, until few more entries are listed than the queue holds.
  __device__ __forceinline__ void narrow(const Survey& all, u32* scratch) {
    __shared__ u32 counts[LONG_THREADS], chosen[3];
    int bits = bit_length(SortKey(all.ones & all.zeros));
    SortKey low = all.ones >> (bits - 1) >> 1 << (bits - 1) << 1;
    u32 below = 0, listed = all.listed;
    for (int pass = 0; bits && listed > batch.most_listed; ++pass) {
      bits = max(bits - SELECT_BITS, 0);
      counts[threadIdx.x] = 0;
      __syncthreads();
      for_each_listed([&](SortKey sort_key) {
        if (sort_key >= low) atomicAdd(&counts[(sort_key - low) >> bits], 1u);
      });
      __syncthreads();
      u32* const total = &batch.scratch->histograms[pass][threadIdx.x];
      if (counts[threadIdx.x]) red_add(total, counts[threadIdx.x]);
      grid_sync(&batch.queue.header->barrier);
      const u32 count = *total, before = below + block_scan(count, scratch).before;
      if (before < batch.queue.capacity && before + count >= batch.queue.capacity) {
        chosen[0] = threadIdx.x, chosen[1] = before, chosen[2] = before + count;
      }
      __syncthreads();
      low += SortKey(chosen[0]) << bits, below = chosen[1], listed = chosen[2];
      bound = min(bound, SortKey(low + ((SortKey(1) << bits) - 1)));
    }
  }
};

// Returns the highest sort key in the queue, or 0 if it is empty. The whole warp calls.
template <class SortKey>
__device__ __forceinline__ SortKey worst_held(const Queue<SortKey>& queue, const Contents& contents) {
  const Span<SortKey> run = lane_index() < queue.levels ? queue.span(lane_index(), contents) : Span<SortKey>{};
  return warp_reduce(run.length ? run.sort_keys[run.length - 1] : SortKey(0), Max());
}

template <class T, int FIELDS>
__global__ void __launch_bounds__(LONG_THREADS, 2)
    screen(const __grid_constant__ LongPushArguments<SortKeyOf<T>, FIELDS> batch) {
  using SortKey = SortKeyOf<T>;
  const auto& queue = batch.queue;
  __shared__ Contents contents;
  __shared__ Arrivals arrivals;
  __shared__ u32 scratch[WARP];
  copy_contents(contents, queue.header->contents);
  __syncthreads();
  if (blockIdx.x == 0) {
    for (int pass = 0; pass < SELECT_PASSES; ++pass) batch.scratch->histograms[pass][threadIdx.x] = 0;
  }

  // A full queue takes only what is better than its worst.
  const u32 room = queue.capacity - contents.size;
  const SortKey worst = room ? 0 : worst_held(queue, contents);
  Screen<T, FIELDS> screen{batch, Stretch(batch.n), SortKey(worst - 1), !room && !worst};
  u32 number;
  Survey all = screen.survey(number, scratch);
  if (all.listed > batch.most_listed && all.ones & all.zeros) {
    screen.narrow(all, scratch);
    all = screen.survey(number, scratch);
  }
  const int side = batch.sort.begin(all.listed, all.ones & all.zeros);
  if (threadIdx.x == 0 && all.unmasked > room) contents.overflowed = 1;
  __syncthreads();
  if (blockIdx.x == 0) copy_contents(batch.scratch->contents, contents);

  const bool fits = all.listed <= room;
  for (u32 first = screen.stretch.begin; all.listed && first < screen.stretch.end; first += Arrivals::SIZE) {
    const auto items = screen.load(first);
    const Scanned<u32> scanned = block_scan<u32>(__popc(items.listed), scratch);
    u32 next = __shfl_sync(ALL_LANES, scanned.before, 0), places[Arrivals::ITEMS], payloads[Arrivals::ITEMS];
#pragma unroll
    for (int i = 0; i < Arrivals::ITEMS; ++i) {
      const bool listed = items.listed >> i & 1;
      const u32 lanes = __ballot_sync(ALL_LANES, listed);
      places[i] = next + __popc(lanes & lanes_below());
      next += __popc(lanes);
      payloads[i] = listed && fits ? queue.free_slot(contents, number + places[i]) : items.row + WARP * i;
    }
#pragma unroll
    for (int i = 0; i < Arrivals::ITEMS; ++i) {
      if (items.listed >> i & 1) {
        batch.sort.keys[side][number + places[i]] = items.sort_keys[i];
        batch.sort.payloads[side][number + places[i]] = arrivals.slots[places[i]] = payloads[i];
        arrivals.rows[places[i]] = items.row + WARP * i;
      }
    }
    if (fits) arrivals.store(queue, batch.fields, scanned.total);
    else __syncthreads();
    number += scanned.total;
  }
}

}  // namespace ks::queueing
