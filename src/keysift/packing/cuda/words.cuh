// Copies the leaves of entries to or from their words. Each element's bytes belong to one thread.
#pragma once
#include "cuda/include/base.cuh"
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

// In the words, an element moves as units of the alignment that it has there.
template <bool PACKS, class Element, class Unit>
__device__ __forceinline__ void move_leaf(const PackArguments& arguments, const Leaf& leaf) {
  constexpr int UNITS = sizeof(Element) / sizeof(Unit);
  const i64 first = blockIdx.x * arguments.tile;
  const u64 count = min(arguments.tile, arguments.entries - first) * leaf.elements, elements = leaf.elements;
  Element* const array = reinterpret_cast<Element*>(leaf.array) + first * leaf.elements;
  u8* const words = arguments.words + first * arguments.entry_bytes + leaf.offset;
  for (u64 i = threadIdx.x; i < count; i += THREADS) {
    Unit* const units = reinterpret_cast<Unit*>(words + i / elements * arguments.entry_bytes) + i % elements * UNITS;
    Element bits = PACKS && leaf.array ? leaf.canonical(array[i]) : 0;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      if constexpr (PACKS) units[unit] = bits >> 8 * sizeof(Unit) * unit;
      else bits |= Element(units[unit]) << 8 * sizeof(Unit) * unit;
    }
    if constexpr (!PACKS) array[i] = leaf.is_bool ? Element(bits != 0) : bits;
  }
}

template <bool PACKS>
__global__ void __launch_bounds__(THREADS) move_leaves(const __grid_constant__ PackArguments arguments) {
  for (int i = 0; i < arguments.leaf_count; ++i) {
    const Leaf& leaf = arguments.leaves[i];
    const auto move = [&](auto element) {
      using Element = decltype(element);
      using Unit = Conditional<sizeof(Element) == 8, u32, Element>;
      if (leaf.offset % sizeof(Unit) == 0) move_leaf<PACKS, Element, Unit>(arguments, leaf);
      else move_leaf<PACKS, Element, u8>(arguments, leaf);
    };
    if (leaf.element_bytes == 1) move(u8());
    else if (leaf.element_bytes == 2) move(u16());
    else if (leaf.element_bytes == 4) move(u32());
    else move(u64());
  }
}

}  // namespace ks::packing
