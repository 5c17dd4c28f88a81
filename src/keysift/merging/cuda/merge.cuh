// The Merge Path kernels. Block x makes tile x of the outputs and writes nothing else, so blocks never race.
#pragma once
#include "merging/cuda/tile.cuh"
#include "merging/tuning.py.cuh"

namespace ks::merging {

template <class Tiling, class Index = void> struct MergeArguments {
  KS_FIELDS(merging, MergeArguments)
};

// Lists the splits of the later tiles. Meanwhile the next kernel may make the earlier tiles.
template <class Tiling> __global__ void list_splits(const MergeArguments<Tiling> merge) {
  pdl_launch_dependents();
  const i64 i = thread_in_grid() / LIST_LANES;
  const i64 split = merge.inputs.template split<LIST_LANES>(merge.splits.first_listed + i);
  if (i < merge.splits.listed && threadIdx.x % LIST_LANES == 0) merge.splits.list[i] = split;
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::THREADS) merge_keys(const MergeArguments<Tiling> merge) {
  __shared__ __align__(128) typename Tiling::Key keys[Tile<Tiling>::ROOM];
  const Tile<Tiling> tile(merge.inputs, merge.splits, keys);
  tile.template merge<false>(keys, nullptr);
  tile.store_keys(merge.merged, keys);
}

template <class Tiling, class Index>
__global__ void __launch_bounds__(Tiling::THREADS) merge_with_index(const MergeArguments<Tiling, Index> merge) {
  __shared__ __align__(128) typename Tiling::Key keys[Tile<Tiling>::ROOM];
  __shared__ __align__(16) u16 sources[Tiling::SIZE];
  const Tile<Tiling> tile(merge.inputs, merge.splits, keys);
  tile.template merge<true>(keys, sources);
  tile.store_keys(merge.merged, keys);
  tile.store_index(merge.positions, sources, merge.inputs.n);
}

struct Leaf {
  KS_FIELDS(merging, Leaf)
};

template <class Tiling> struct LeafArguments {
  KS_FIELDS(merging, LeafArguments)
};

// Copies a tile's entries of one leaf, consecutive threads writing consecutive units. The blocks along y take turns at
// windows of units, which are short enough that a multiplication finds the entry that a unit belongs to.
template <class Unit, class Tiling>
__device__ __forceinline__ void move_leaf(const Leaf& leaf, const Tile<Tiling>& tile, const u16* sources, i64 window) {
  constexpr int THREADS = Tiling::THREADS, IN_FLIGHT = sizeof(Unit) > 8 ? 4 : 7;
  const i64 units = u64(leaf.entry_bytes) / sizeof(Unit), total = tile.count * units;
  const u32 span = min(units, window), reciprocal = (1u << 31) / span + 1;
#pragma unroll 1
  for (i64 start = i64(blockIdx.y) * window; start < total; start += i64(gridDim.y) * window) {
    const int first_entry = start ? u64(start) / units : 0, length = min(total - start, window);
    const u32 lead = span - min((first_entry + 1) * units - start, i64(span));
    const Unit* a = reinterpret_cast<const Unit*>(leaf.a) + (tile.a_first - tile.all.a_begin) * units + start;
    const Unit* b = reinterpret_cast<const Unit*>(leaf.b) + (tile.b_first - tile.all.b_begin) * units + start;
    Unit* target = reinterpret_cast<Unit*>(leaf.merged) + tile.first * units + start;
#pragma unroll 1
    for (int first = threadIdx.x; first < length; first += IN_FLIGHT * THREADS) {
      Unit held[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        // The last unit is read again and again, and unless it is wide also written. With a branch, the compiler would
        // put each narrow load next to its store.
        const u32 unit = min(first + i * THREADS, length - 1);
        const int entry = first_entry + __umulhi(2 * (lead + unit), reciprocal), source = sources[entry];
        held[i] = __ldg((source < tile.all.b_begin ? a : b) + ((source - entry) * units + unit));
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (sizeof(Unit) <= 8) target[u32(min(first + i * THREADS, length - 1))] = held[i];
        else if (i * THREADS < length - first) (target + first)[i * THREADS] = held[i];
      }
    }
  }
}

// The blocks along y each repeat a tile's merge and share its values, so that a few wide entries still fill the GPU.
// `merged` may be null.
template <class Tiling>
__global__ void __launch_bounds__(Tiling::THREADS, 5)
merge_with_leaves(const __grid_constant__ LeafArguments<Tiling> arguments) {
  const MergeArguments<Tiling>& merge = arguments.keys;
  __shared__ __align__(128) typename Tiling::Key keys[Tile<Tiling>::ROOM];
  __shared__ u16 sources[Tiling::SIZE];
  const Tile<Tiling> tile(merge.inputs, merge.splits, keys);
  tile.template merge<true>(keys, sources);
  if (merge.merged && blockIdx.y == 0) tile.store_keys(merge.merged, keys);
  for (int i = 0; i < arguments.leaf_count; ++i) {
    const Leaf& leaf = arguments.leaves[i];
    const u64 alignment = u64(leaf.a) | u64(leaf.b) | leaf.entry_bytes;
    if (alignment % 16 == 0) move_leaf<uint4>(leaf, tile, sources, arguments.window);
    else if (alignment % 8 == 0) move_leaf<u64>(leaf, tile, sources, arguments.window);
    else if (alignment % 4 == 0) move_leaf<u32>(leaf, tile, sources, arguments.window);
    else if (alignment % 2 == 0) move_leaf<u16>(leaf, tile, sources, arguments.window);
    else move_leaf<u8>(leaf, tile, sources, arguments.window);
  }
}

}  // namespace ks::merging
