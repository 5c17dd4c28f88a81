// Atomic sums of values of any width, with privatization of frequent keys in shared memory.
#pragma once
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

// Adds to cells of type V, which is unsigned, f32 or f64. The first cells that a block meets get a partial sum in
// shared memory; a frequent key is all but sure to be among them, and so costs one global atomic for each block.
template <class V> struct Adder {
  using Value = Bits<V>;
  using Sum = Conditional<sizeof(V) < 4, u32, V>;
  static constexpr int SIZE = 1 << PARTIAL_SUM_BITS;

  u64 cells[SIZE];
  Sum sums[SIZE];

  __device__ void start() {
    for (int entry = threadIdx.x; entry < SIZE; entry += blockDim.x) cells[entry] = 0, sums[entry] = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void add(Value* cell, Value bits) {
    Sum addend = bit_cast<V>(bits);
    u64 address = reinterpret_cast<u64>(cell);
    u32 home = u32(address) * 0x9e3779b1u >> (32 - PARTIAL_SUM_BITS);
    for (int way = 0; way < 2; ++way) {
      u64 owner = *static_cast<volatile u64*>(cells + (home ^ way));
      if (!owner) owner = atomicCAS(cells + (home ^ way), 0ull, address);
      if (!owner || owner == address) return void(atomicAdd(sums + (home ^ way), addend));
    }
    add_to_table(cell, addend);
  }

  __device__ void finish() {
    __syncthreads();
    for (int entry = threadIdx.x; entry < SIZE; entry += blockDim.x)
      if (cells[entry]) add_to_table(reinterpret_cast<Value*>(cells[entry]), sums[entry]);
  }

  static __device__ __forceinline__ void add_to_table(Value* cell, Sum addend) {
    if (addend == 0) return;
    if constexpr (sizeof(V) < 4) {
      atomic_update(cell, [&](Value old) { return Value(old + addend); });
    } else if (is_same<V, f32> && fabsf(addend) < 0x1p-100f) {
      // The hardware's atomic flushes subnormals to zero, which only so small an addend can show.
      Value old, seen = 0;
      do old = seen, seen = atomicCAS(cell, old, bit_cast<Value>(bit_cast<V>(old) + addend));
      while (seen != old);
    } else {
      red_add(reinterpret_cast<V*>(cell), addend);
    }
  }
};

}  // namespace ks::hashing
