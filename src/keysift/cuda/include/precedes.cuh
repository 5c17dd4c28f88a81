// The one order as a comparison of elements' bits. For floats it is cheaper than comparing their `ordered` forms.
#pragma once
#include "cuda/include/half.cuh"
#include "cuda/include/order.cuh"

namespace ks {

template <class T, bool DESCENDING> struct Precedes {
  using Key = Bits<T>;

  __device__ __forceinline__ bool operator()(Key x, Key y) const { return DESCENDING ? less(y, x) : less(x, y); }

  __device__ __forceinline__ static bool less(Key x, Key y) {
    const auto left = number(x), right = number(y);
    if constexpr (is_float<T>) return !(left >= right) & (left == left);
    else return left < right;
  }

  __device__ __forceinline__ static auto number(Key bits) {
    if constexpr (is_float<T> && sizeof(T) == 2) return to_f32(T{bits});
    else return bit_cast<T>(bits);
  }
};

}  // namespace ks
