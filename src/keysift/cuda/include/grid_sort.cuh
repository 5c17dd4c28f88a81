// A stable LSD radix sort of (key, payload) pairs in one cooperative kernel. Bits that all keys share cost no pass.
//
// Each block owns a stretch of the pairs. In a pass it counts the stretch's digits, learns at a barrier where its pairs
// of each digit go (after all lower digits, and after that digit in earlier blocks), and moves them there tile by tile.
// No two pairs get the same position, and a pass writes the side that it does not read.
#pragma once
#include "cuda/grid_sort.py.cuh"
#include "cuda/include/atomics.cuh"
#include "cuda/include/radix_sort.cuh"
#include "cuda/include/sync.cuh"

namespace ks {

constexpr int GRID_SORT_DIGITS = 256, GRID_SORT_GROUPS = GRID_SORT_MAX_BLOCKS / GRID_SORT_GROUP;
static_assert(GRID_SORT_DIGITS == RADIX_SORT_DIGITS, "lanes_with_digit compares this many");

struct GridSortState {
  u64 differing;
  u32 length, barrier;
  u32 block_counts[GRID_SORT_MAX_BLOCKS][GRID_SORT_DIGITS];
  u32 group_counts[8 * GRID_SORT_GROUPS * GRID_SORT_DIGITS];  // Each pass has its own.
};
static_assert(sizeof(GridSortState) == GRID_SORT_STATE_BYTES);

// Returns the position of the lowest digit that holds bits of `differing`, and clears those.
template <class Key> __device__ __forceinline__ int take_digit(Key& differing) {
  const int shift = min(bit_length(Key(differing & -differing)) - 1, int(8 * sizeof(Key)) - 8);
  differing &= ~(Key(GRID_SORT_DIGITS - 1) << shift);
  return shift;
}

template <class Key> struct GridSort {
  KS_FIELDS(cuda, GridSort)

  __device__ static int passes(Key differing) {
    int count = 0;
    for (; differing; ++count) take_digit(differing);
    return count;
  }

  // An earlier kernel calls this with its whole grid, and writes the pairs to the side that it returns. `differing` has
  // every bit in which two keys differ.
  __device__ __forceinline__ int begin(u32 length, Key differing) const {
    const int count = passes(differing);
    for (i64 i = thread_in_grid(); i < count * GRID_SORT_GROUPS * GRID_SORT_DIGITS; i += threads_in_grid()) {
      state->group_counts[i] = 0;
    }
    if (thread_in_grid() == 0) state->differing = differing, state->length = length, state->barrier = 0;
    return count % 2;
  }
};

// A barrier for the first `blocks` of the grid. `arrivals` is this block's count of all arrivals so far.
__device__ __forceinline__ void sync_first_blocks(u32* barrier, u32 blocks, u32& arrivals) {
  arrivals += blocks;
  __syncthreads();
  if (threadIdx.x == 0 && blocks > 1) {
    __threadfence();
    atomicAdd(barrier, 1u);
    while (load_acquire(barrier) < arrivals) spin();
  }
  __syncthreads();
}

template <class Key> struct alignas(2 * sizeof(Key)) GridSortPair {
  Key key;
  u32 payload;
};

// Returns, in the thread of each digit, where the block's first pair of that digit goes, once all have counted.
// A thread for each digit sums the groups, while another sums the earlier blocks of this group.
__device__ __forceinline__ u32 first_position(const GridSortState& state, const u32* group_counts, u32 blocks,
                                              u32* of_digit, u32* scratch) {
  const u32 digit = threadIdx.x % GRID_SORT_DIGITS, group = blockIdx.x / GRID_SORT_GROUP;
  u32 total = 0, earlier = 0;
  if (threadIdx.x < GRID_SORT_DIGITS) {
#pragma unroll
    for (u32 i = 0; i < GRID_SORT_GROUPS; ++i) {
      const u32 count = i * GRID_SORT_GROUP < blocks ? group_counts[i * GRID_SORT_DIGITS + digit] : 0;
      total += count, earlier += i < group ? count : 0;
    }
  } else if (threadIdx.x < 2 * GRID_SORT_DIGITS) {
#pragma unroll
    for (u32 i = 0; i < GRID_SORT_GROUP - 1; ++i) {
      earlier += i < blockIdx.x % GRID_SORT_GROUP ? state.block_counts[group * GRID_SORT_GROUP + i][digit] : 0;
    }
    of_digit[digit] = earlier;
  }
  earlier += block_scan(total, scratch).before;
  return earlier + of_digit[digit];
}

template <class Key, int THREADS, int ROUNDS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS) grid_sort(const GridSort<Key> sort) {
  constexpr int WARPS = THREADS / WARP, DIGITS = GRID_SORT_DIGITS;
  static_assert(THREADS >= 2 * DIGITS && THREADS * ROUNDS < 1 << 16);
  GridSortPair<Key>* const staged = dynamic_shared<GridSortPair<Key>>();
  __shared__ __align__(16) u16 starts[WARPS][DIGITS];
  __shared__ u32 counts[DIGITS], offsets[DIGITS], scratch[WARP];
  GridSortState& state = *sort.state;
  Key differing = state.differing;
  const u32 length = state.length, blocks = min(gridDim.x, ceil_div<u32>(length, sort.least_share));
  if (blockIdx.x >= blocks) return;

  // A stretch is cut into equal tiles, as few as can be.
  const u32 share = ceil_div<u32>(length, blocks * WARP) * WARP;
  const u32 begin = min(length, blockIdx.x * share), end = min(length, begin + share);
  const int rounds = ceil_div<u32>(share, ceil_div<u32>(share, THREADS * ROUNDS) * THREADS), tile = rounds * THREADS;
  const int own = warp_index() * WARP * rounds + lane_index();
  const bool is_digit = threadIdx.x < DIGITS;
  u16* const ours = starts[warp_index()];
  u32* group_counts = state.group_counts;
  u32 arrivals = 0;

  for (bool odd = sort.passes(differing) % 2; differing; odd = !odd, group_counts += GRID_SORT_GROUPS * DIGITS) {
    const int shift = take_digit(differing);
    const auto digit_of = [=](Key key) { return u32(key >> shift) % DIGITS; };
    const Key* const old_keys = odd ? sort.keys[1] : sort.keys[0];
    const u32* const old_payloads = odd ? sort.payloads[1] : sort.payloads[0];

    // A short tile is filled up with the highest key, whose copies stay at its end.
    Key keys[ROUNDS];
    const auto load_tile = [&](u32 first) {
      const Key* const own_keys = opaque(old_keys + first + own);
      const int left = min(end - first, u32(tile)) - own;
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) keys[i] = i < rounds && WARP * i < left ? own_keys[WARP * i] : ~Key(0);
    };
    load_tile(begin);

    // The first tile is counted as it is ranked.
    if (is_digit) counts[threadIdx.x] = 0;
    __syncthreads();
    constexpr int VECTOR = 16 / sizeof(Key), LOADS = 4;
    for (u32 first = begin + tile + threadIdx.x * VECTOR; first < end; first += LOADS * THREADS * VECTOR) {
      Pack<Key, VECTOR> packs[LOADS];
#pragma unroll
      for (u32 i = 0, at = first; i < LOADS; ++i, at += THREADS * VECTOR) {
        packs[i] = *reinterpret_cast<const Pack<Key, VECTOR>*>(old_keys + (at < end ? at : first));
      }
#pragma unroll
      for (u32 i = 0, at = first; i < LOADS; ++i, at += THREADS * VECTOR) {
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
          if (at + j < end) atomicAdd(&counts[digit_of(packs[i].at[j])], 1u);
        }
      }
    }

    u32 position = 0;
    for (u32 first = begin; first == begin || first < end; first += tile) {
      const int size = min(end - first, u32(tile));
      if (const int i = threadIdx.x * WARP; i < size) prefetch(old_payloads + first + i);

      reinterpret_cast<uint4*>(ours)[lane_index()] = uint4{};
      __syncwarp();
      u32 ranks[ROUNDS];
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) {
        if (i >= rounds) break;
        const u32 digit = digit_of(keys[i]), alike = lanes_with_digit(digit);
        ranks[i] = ours[digit] + __popc(alike & lanes_below());
        __syncwarp();
        if (alike >> lane_index() == 1) ours[digit] = ranks[i] + 1;
        __syncwarp();
      }
      const u32* const own_payloads = opaque(old_payloads + first + own);
      u32 payloads[ROUNDS];
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) payloads[i] = i < rounds && own + WARP * i < size ? own_payloads[WARP * i] : 0;
      __syncthreads();

      u32 count = 0;
      if (is_digit) {
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) count += starts[warp][threadIdx.x];
        if (threadIdx.x == DIGITS - 1) count -= tile - size;
        if (first == begin) {
          const u32 in_block = state.block_counts[blockIdx.x][threadIdx.x] = counts[threadIdx.x] + count;
          if (in_block) red_add(&group_counts[blockIdx.x / GRID_SORT_GROUP * DIGITS + threadIdx.x], in_block);
        }
      }
      const u32 start = block_scan(count, scratch).before;
      if (is_digit) {
        u32 next = start;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) {
          const u32 of_warp = starts[warp][threadIdx.x];
          starts[warp][threadIdx.x] = next;
          next += of_warp;
        }
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) {
        if (i < rounds) staged[ranks[i] + ours[digit_of(keys[i])]] = {keys[i], payloads[i]};
      }
      if (first + tile < end) load_tile(first + tile);

      if (first == begin) {
        sync_first_blocks(&state.barrier, blocks, arrivals);
        position = first_position(state, group_counts, blocks, counts, scratch);
      }
      if (is_digit) offsets[threadIdx.x] = position - start;
      position += count;
      __syncthreads();
      Key* const new_keys = opaque(odd ? sort.keys[0] : sort.keys[1]);
      u32* const new_payloads = opaque(odd ? sort.payloads[0] : sort.payloads[1]);
#pragma unroll 4
      for (int i = threadIdx.x; i < size; i += THREADS) {
        const GridSortPair<Key> pair = staged[i];
        const u32 target = offsets[digit_of(pair.key)] + i;
        new_keys[target] = pair.key, new_payloads[target] = pair.payload;
      }
    }
    if (differing) sync_first_blocks(&state.barrier, blocks, arrivals);
  }
}

}  // namespace ks
