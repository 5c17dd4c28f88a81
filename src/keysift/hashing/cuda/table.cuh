// A hash table whose keys have KEY_WIDTH elements and whose values have VALUE_WIDTH. geometry.py describes the layout.
#pragma once
#include "cuda/include/order.cuh"
#include "cuda/include/ptx.cuh"
#include "hashing/cuda/slots.cuh"

namespace ks::hashing {

struct Header {
  u64 count;
  u64 seed;
  u64 overflowed;
  u32 clock;  // No mark is above it between calls.
  u32 barrier;
};
constexpr Header WORD_NUMBERS = {0, 1, 2};
static_assert(WORD_NUMBERS.count == COUNT && WORD_NUMBERS.seed == SEED && WORD_NUMBERS.overflowed == OVERFLOWED);
static_assert(sizeof(Header) <= HEADER_BYTES);

// The hash is a bijection, so the tag of a key of up to 8 bytes identifies it.
__device__ __forceinline__ u64 mix(u64 x, u64 multiplier = MULTIPLIER) {
  x = (x ^ x >> 32) * multiplier;
  x = (x ^ x >> 32) * multiplier;
  return x ^ x >> 32;
}
static_assert(MULTIPLIER * INVERSE_MULTIPLIER == 1);

// This bijection of 32 bits serves compact slots. It too is undone with the inverse multiplier.
__device__ __forceinline__ u32 mix_short(u32 x, u32 multiplier = u32(MULTIPLIER)) {
#pragma unroll
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 16) * multiplier;
  return x ^ x >> 16;
}

template <class T> __device__ __forceinline__ Bits<T> canonical(Bits<T> bits) {
  if constexpr (is_float<T>) {
    Bits<T> magnitude = bits & Bits<T>(~SIGN_BIT<T>);
    if (magnitude > INFINITY_BITS<T>) return INFINITY_BITS<T> | INFINITY_BITS<T> >> 1;
    if (magnitude == 0) return 0;
  }
  return bits;
}

template <class T> struct Source {
  KS_FIELDS(hashing, Source)

  __device__ T operator[](i64 index) const { return data ? data[index & index_bits] : T(bits); }
};

// An indexer has a VALUE_WIDTH of 0, and the type of its ids for V.
template <class K, int KEY_WIDTH, class V, int VALUE_WIDTH, bool IS_COMPACT = false> struct Table {
  using Slots = SlotsOf<IS_COMPACT>;
  using Key = Bits<K>;
  using ValueType = V;
  using Value = Bits<V>;
  static constexpr int KEYS = KEY_WIDTH, VALUES = VALUE_WIDTH;
  static constexpr int KEYS_IN_WORD = 8 / sizeof(K);
  static constexpr bool WIDE = KEY_WIDTH > KEYS_IN_WORD;
  static constexpr bool IN_ROWS = WIDE || VALUE_WIDTH != 1;
  static constexpr bool PACKED = !IN_ROWS && sizeof(V) <= 4, COMPACT = IS_COMPACT;

  struct Batch {
    KS_FIELDS(hashing, Batch)

    __device__ bool has(i64 i) const { return !mask || mask[i]; }
    __device__ const Key* operator[](i64 i) const { return keys + i * KEY_WIDTH; }

    __device__ void prefetch_key(i64 i) const {
      if (u64(i) < u64(size)) prefetch(keys + i * KEY_WIDTH);
    }
  };

  KS_FIELDS(hashing, Table)

  // Returns eight bytes of a key, from element `start` on.
  static __device__ __forceinline__ u64 word_of(const Key* key, int start) {
    u64 word = 0;
#pragma unroll
    for (int k = 0; k < KEYS_IN_WORD; ++k)
      if (start + k < KEY_WIDTH) word |= u64(canonical<K>(key[start + k])) << 8 * sizeof(K) * k;
    return word;
  }

  static __device__ __forceinline__ u64 tag_of_word(u64 word, u64 seed) {
    return COMPACT ? CompactSlot::tag_of_hash(mix_short(word ^ seed)) : mix(word ^ seed);
  }

  // A code stands for a key that is not wide, in 32 bits if the key fits there. It is the hash wherever that fits too.
  static constexpr bool SHORT = KEY_WIDTH * sizeof(K) <= 4;
  static __device__ __forceinline__ u64 code_of(u64 word, u64 seed) {
    return COMPACT ? mix_short(word ^ seed) : SHORT ? word : mix(word ^ seed);
  }
  static __device__ __forceinline__ u64 tag_of_code(u64 code, u64 seed) {
    return COMPACT ? CompactSlot::tag_of_hash(code) : SHORT ? mix(code ^ seed) : code;
  }

  static __device__ __forceinline__ u64 word_of_tag(u64 tag, u64 seed) {
    return (COMPACT ? mix_short(tag >> 32, u32(INVERSE_MULTIPLIER)) : mix(tag, INVERSE_MULTIPLIER)) ^ seed;
  }

  static __device__ __forceinline__ u64 tag_of(const Key* key, u64 seed) {
    u64 tag = seed;
#pragma unroll 4
    for (int start = 0; start < KEY_WIDTH; start += KEYS_IN_WORD) tag = tag_of_word(word_of(key, start), tag);
    return WIDE ? tag | 1 : tag;  // A spare bucket has room for one key only.
  }

  static __device__ __forceinline__ bool same_key(const Key* a, const Key* b) {
    bool same = true;
#pragma unroll 8
    for (int k = 0; k < KEY_WIDTH; ++k) same &= canonical<K>(a[k]) == canonical<K>(b[k]);
    return same;
  }

  static __device__ __forceinline__ void copy_key(Key* to, const Key* key) {
#pragma unroll 8
    for (int k = 0; k < KEY_WIDTH; ++k) to[k] = canonical<K>(key[k]);
  }

  __device__ Key* key_in(i64 row) const { return keys + row * KEY_WIDTH; }
  __device__ void store_key(i64 row, const Key* key) const { copy_key(key_in(row), key); }

  template <bool FROZEN = false> __device__ __forceinline__ Found find(const Key* key, u64 tag) const {
    auto is_key = [&](u64 payload) { return !WIDE || same_key(key, key_in(row_of_payload(payload))); };
    return slots.template find<FROZEN>(tag, is_key);
  }

  // A cell is where an entry's value and mark are: its row, or else its slot.
  __device__ i64 cell_of(i64 slot, u64 payload) const { return IN_ROWS ? row_of_payload(payload) : slot; }

  __device__ Value* value_in(i64 cell) const {
    return IN_ROWS ? values + cell * VALUE_WIDTH : reinterpret_cast<Value*>(&slots.at[cell].payload);
  }

  __device__ u32* mark_of(i64 cell) const {
    return PACKED ? reinterpret_cast<u32*>(&slots.at[cell].payload) + 1 : marks + cell;
  }
};

}  // namespace ks::hashing
