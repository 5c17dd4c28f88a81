// Atomic reductions of values of any width, with privatization of frequent keys in shared memory.
#pragma once
#include "cuda/include/grid.cuh"
#include "cuda/include/half.cuh"
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

enum Reduce { LAST, FIRST, SUM, MINIMUM, MAXIMUM, ERASE, ASSIGN_IDS };

template <class V> constexpr bool is_half = is_float<V> && sizeof(V) == 2;

// Floats are added in float32 or float64.
template <class V> __device__ __forceinline__ auto widen(Bits<V> bits) {
  if constexpr (sizeof(V) == 8) return bit_cast<f64>(bits);
  else return to_f32(bit_cast<V>(bits));
}

// A sum that is NaN has all bits set but the sign.
template <class V, class Wide> __device__ __forceinline__ Bits<V> narrow(Wide sum) {
  if (sum != sum) return Bits<V>(~SIGN_BIT<V>);
  if constexpr (sizeof(V) == 8) return bit_cast<Bits<V>>(sum);
  else return bit_cast<Bits<V>>(from_f32<V>(sum));
}

// Returns a sort key under which the better value is the smaller.
template <class V, Reduce REDUCE> __device__ __forceinline__ Bits<V> merit(Bits<V> bits) {
  return REDUCE == MINIMUM ? ordered<V>(bits) : Bits<V>(~ordered<V>(bits));
}

// Says whether other bits are equal to these, as they are for a zero or a NaN.
template <class V> __device__ __forceinline__ bool has_twins(Bits<V> bits) {
  Bits<V> magnitude = bits & Bits<V>(~SIGN_BIT<V>);
  return is_float<V> && (magnitude == 0 || magnitude > INFINITY_BITS<V>);
}

// Adds to an integer of under 4 bytes without a compare-and-swap, whose retries would grow with the contention. It adds
// to the whole word, and then takes back what was carried into the higher fields, which may in turn carry further.
// Meanwhile nothing else may use those fields, except in the same way.
template <class Value> __device__ __forceinline__ void add_within_word(Value* cell, Value addend) {
  constexpr u32 TOPS = sizeof(Value) == 1 ? 0x80808080u : 0x80008000u;
  const int offset = reinterpret_cast<u64>(cell) % 4;
  u32* const word = reinterpret_cast<u32*>(reinterpret_cast<u8*>(cell) - offset);
  for (u32 addends = u32(addend) << 8 * offset; addends;) {
    const u32 old = atomicAdd(word, addends), actual = old + addends;
    const u32 wanted = ((old & ~TOPS) + (addends & ~TOPS)) ^ ((old ^ addends) & TOPS);
    addends = ((wanted | TOPS) - (actual & ~TOPS)) ^ ((wanted ^ ~actual) & TOPS);
  }
}

// Adds to cells of type V, which is unsigned, f32 or f64.
template <class V> struct Adding {
  using Value = Bits<V>;
  using Partial = Conditional<sizeof(V) < 4, u32, V>;

  static __device__ Partial partial_of(Value bits) { return bit_cast<V>(bits); }
  static __device__ void add_to_block(Partial* sum, Partial addend) { atomicAdd(sum, addend); }

  static __device__ __forceinline__ void add_to_table(Value* cell, Partial addend) {
    if (addend == 0) return;
    if constexpr (sizeof(V) < 4) {
      add_within_word(cell, Value(addend));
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

// Keeps the best in cells of type V, of values that have no twins. A partial result is the complement of a merit.
template <class V, Reduce REDUCE> struct Comparing {
  using Value = Bits<V>;
  using Partial = Conditional<sizeof(V) < 4, u32, Value>;

  static __device__ Partial partial_of(Value bits) { return Value(~merit<V, REDUCE>(bits)); }
  static __device__ void add_to_block(Partial* best, Partial offered) { atomicMax(best, offered); }

  static __device__ __forceinline__ void add_to_table(Value* cell, Partial offered) {
    Value value = from_ordered<V>(REDUCE == MINIMUM ? ~offered : offered);
    atomic_update(cell, [&](Value old) { return offered > partial_of(old) ? value : old; });
  }
};

// The first cells that a block meets get a partial result in shared memory. A frequent key is all but sure to be among
// them, and so costs one global atomic for each block.
template <class Rule> struct Combiner : Rule {
  using Value = typename Rule::Value;
  static constexpr int BITS = PARTIAL_SUM_BITS - (MAX_THREADS_PER_SM < 2048), SIZE = 1 << BITS;

  u64 cells[SIZE];
  typename Rule::Partial partials[SIZE];

  __device__ void start() {
    for (int entry = threadIdx.x; entry < SIZE; entry += blockDim.x) cells[entry] = 0, partials[entry] = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void add(Value* cell, Value bits, bool may_combine = true) {
    u64 address = reinterpret_cast<u64>(cell);
    u32 home = u32(address) * 0x9e3779b1u >> (32 - BITS);
    for (int way = 0; may_combine && way < 2; ++way) {
      u64 owner = *static_cast<volatile u64*>(cells + (home ^ way));
      if (!owner) owner = atomicCAS(cells + (home ^ way), 0ull, address);
      if (!owner || owner == address) return Rule::add_to_block(partials + (home ^ way), Rule::partial_of(bits));
    }
    Rule::add_to_table(cell, Rule::partial_of(bits));
  }

  __device__ void finish() {
    __syncthreads();
    for (int entry = threadIdx.x; entry < SIZE; entry += blockDim.x)
      if (cells[entry]) Rule::add_to_table(reinterpret_cast<Value*>(cells[entry]), partials[entry]);
  }
};

template <class V> using Adder = Combiner<Adding<V>>;

}  // namespace ks::hashing
