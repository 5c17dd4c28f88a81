// A queue's keys, which are numbers or pairs of them, and their sort keys.
#pragma once
#include "cuda/include/order.cuh"

namespace ks::queueing {

template <class T> struct KeyPair {
  T first, second;
};

template <class T> struct KeyTraits { using Number = T; };
template <class T> struct KeyTraits<KeyPair<T>> { using Number = T; };
template <class T> using NumberOf = typename KeyTraits<T>::Number;
template <class T> constexpr bool is_pair = !is_same<T, NumberOf<T>>;
template <class T> using SortKeyOf = Conditional<sizeof(T) == 8, u64, u32>;

// Returns the bits of a key in the caller's array, where a pair is aligned only as its numbers are.
template <class T> __device__ __forceinline__ Bits<T> load_key(const u8* keys, i64 row) {
  const auto* numbers = reinterpret_cast<const Bits<NumberOf<T>>*>(keys);
  if constexpr (is_pair<T>) return numbers[2 * row] | Bits<T>(numbers[2 * row + 1]) << 4 * sizeof(T);
  else return numbers[row];
}

// A pair's sort key has that of its first number in the upper half.
template <class T> __device__ __forceinline__ SortKeyOf<T> sort_key_of(Bits<T> key, bool largest) {
  if constexpr (is_pair<T>) {
    const SortKeyOf<T> first = sort_key_of<NumberOf<T>>(key, largest);
    return first << 4 * sizeof(T) | sort_key_of<NumberOf<T>>(key >> 4 * sizeof(T), largest);
  } else {
    return Bits<T>(ordered<T>(key) ^ (largest ? ~Bits<T>(0) : 0));
  }
}

// Returns the highest sort key of the keys that are, or begin with, this number.
template <class T> __device__ __forceinline__ SortKeyOf<T> last_sort_key_of(Bits<NumberOf<T>> number, bool largest) {
  const SortKeyOf<T> sort_key = sort_key_of<NumberOf<T>>(number, largest);
  return is_pair<T> ? ((sort_key + 1) << 4 * sizeof(T)) - 1 : sort_key;
}

}  // namespace ks::queueing
