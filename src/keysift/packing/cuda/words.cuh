// Copies the leaves of entries to or from their words. A block stages a tile of the words in shared memory, where the
// leaves are interleaved, so all its accesses to global memory are coalesced. It alone writes those words, or the
// elements that begin in them.
#pragma once
#include "cuda/include/ptx.cuh"
#include "packing/cuda/arguments.py.cuh"
#include "packing/tuning.py.cuh"

namespace ks::packing {

struct Leaf {
  KS_FIELDS(packing, Leaf)

  // Returns the one form of an element: 0.0 for both zeros, a quiet NaN for all NaNs, and 1 for true.
  template <class Element> __device__ __forceinline__ Element canonical(Element bits) const {
    const Element magnitude = Element(bits << 1) >> 1;
    if (infinity) return magnitude > infinity ? Element(infinity | infinity >> 1) : magnitude ? bits : Element(0);
    return is_bool ? Element(bits != 0) : bits;
  }
};

struct PackArguments {
  KS_FIELDS(packing, PackArguments)
};

// Holds a tile between two margins, for the elements that cross its ends. A gap after each 32 words spreads the banks.
struct Tile {
  static constexpr int MARGIN = 2, WORDS = TILE_WORDS + 2 * MARGIN;
  u32 words[WORDS + WORDS / 32];

  template <class Unit> __device__ Unit& at(u32 byte) {
    return *reinterpret_cast<Unit*>(reinterpret_cast<u8*>(words) + byte + byte / 128 * 4);
  }
};

// The elements of one leaf that belong to a tile are consecutive in its array.
struct Run {
  u8* array;
  u32 count, start, gap;  // The first is at byte `start` of the tile, and `gap` bytes of other leaves end each entry.
  u32 lead, reciprocal;   // They find the entry of an element by a multiplication.

  Run() = default;
  // With `overlaps`, an element that begins before the tile belongs to it too.
  __device__ Run(const Leaf& leaf, i64 entry_bytes, i64 begin, i64 end, bool overlaps) {
    const i64 size = 1 << leaf.element_shift, leaf_bytes = leaf.elements * size;
    const auto first_from = [&](i64 byte, i64 rounding) {
      const i64 entry = u64(byte) / entry_bytes, into = byte - entry * entry_bytes - leaf.offset;
      const i64 column = max(into + rounding, i64(0)) >> leaf.element_shift;
      return column < leaf.elements ? Pack<i64, 2>{{entry, column}} : Pack<i64, 2>{{entry + 1, 0}};
    };
    const auto [entry, column] = first_from(begin, overlaps ? 0 : size - 1).at;
    const auto [last_entry, last_column] = first_from(end, size - 1).at;
    const i64 span = min(leaf.elements, i64(4 * Tile::WORDS));
    array = leaf.array + entry * leaf_bytes + column * size;
    count = (last_entry - entry) * leaf.elements + last_column - column;
    start = entry * entry_bytes + leaf.offset + column * size - begin + 4 * Tile::MARGIN;
    gap = entry_bytes - leaf_bytes, lead = span - min(leaf.elements - column, span);
    reciprocal = (1u << 31) / u32(span) + 1;
  }
};

// In the words, an element moves as units of the alignment that it has there.
template <bool PACKS, class Element, class Unit>
__device__ __forceinline__ void move_leaf(const Leaf& leaf, const Run run, Tile& tile) {
  constexpr int UNITS = sizeof(Element) / sizeof(Unit), IN_FLIGHT = PACKS && UNITS <= 2 ? LOADS : 1;
  Element* const array = reinterpret_cast<Element*>(run.array);
#pragma unroll 1
  for (u32 first = threadIdx.x; first < run.count; first += IN_FLIGHT * THREADS) {
    Element held[IN_FLIGHT] = {};
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; ++k) {
      if (PACKS && first + k * THREADS < run.count) held[k] = (array + first)[k * THREADS];
    }
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; ++k) {
      const u32 i = first + k * THREADS;
      if (i >= run.count) break;
      const u32 byte = run.start + i * u32(sizeof(Element)) + __umulhi(2 * (run.lead + i), run.reciprocal) * run.gap;
      Element bits = PACKS ? leaf.canonical(held[k]) : 0;
#pragma unroll
      for (u32 unit = 0; unit < UNITS; ++unit) {
        Unit& staged = tile.at<Unit>(byte + unit * u32(sizeof(Unit)));
        if constexpr (PACKS) staged = bits >> 8 * sizeof(Unit) * unit;
        else bits |= Element(staged) << 8 * sizeof(Unit) * unit;
      }
      if constexpr (!PACKS) array[i] = leaf.is_bool ? Element(bits != 0) : bits;
    }
  }
}

template <bool PACKS>
__global__ void __launch_bounds__(THREADS) move_leaves(const __grid_constant__ PackArguments arguments) {
  __shared__ Tile tile;
  __shared__ Run runs[LEAVES_PER_LAUNCH];
  const i64 first = blockIdx.x * arguments.tile;
  const u32 length = min(arguments.tile, arguments.size - first);
  const u32 staged = min(arguments.tile + (PACKS ? 0 : Tile::MARGIN), arguments.size - first);
  u32* const words = arguments.words + first;
  const auto word = [&](u32 i) -> u32& { return tile.at<u32>(4 * (Tile::MARGIN + i)); };
  if (threadIdx.x < arguments.leaf_count) {
    const Leaf& leaf = arguments.leaves[threadIdx.x];
    runs[threadIdx.x] = Run(leaf, arguments.entry_bytes, 4 * first, 4 * (first + length), PACKS);
  }
#pragma unroll LOADS
  for (u32 i = threadIdx.x; i < staged; i += THREADS) word(i) = !PACKS || arguments.keeps_words ? __ldcg(words + i) : 0;
  __syncthreads();

  for (int i = 1; PACKS && i < arguments.leaf_count; ++i) {
    const u32 byte = 128 * threadIdx.x;
    if (byte < runs[i].count << arguments.leaves[i].element_shift) prefetch(runs[i].array + byte);
  }
  for (int i = 0; i < arguments.leaf_count; ++i) {
    const Leaf& leaf = arguments.leaves[i];
    const auto move = [&](auto element) {
      using Element = decltype(element);
      using Unit = Conditional<sizeof(Element) == 8, u32, Element>;
      if (leaf.offset % sizeof(Unit) == 0) move_leaf<PACKS, Element, Unit>(leaf, runs[i], tile);
      else move_leaf<PACKS, Element, u8>(leaf, runs[i], tile);
    };
    if (leaf.element_shift == 0) move(u8());
    else if (leaf.element_shift == 1) move(u16());
    else if (leaf.element_shift == 2) move(u32());
    else move(u64());
  }
  if constexpr (PACKS) {
    __syncthreads();
#pragma unroll 4
    for (u32 i = threadIdx.x; i < length; i += THREADS) words[i] = word(i);
  }
}

}  // namespace ks::packing
