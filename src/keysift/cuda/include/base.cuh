// Types and small helpers that all device code uses. No outside header is available at run time.
#pragma once

// Declares the fields of a struct that a Python module describes; see headers.py.
#define KS_FIELDS(family, Struct) KS_FIELDS_##family##_##Struct

namespace ks {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Conditional = typename Choose<FIRST, A, B>::type;

// The unsigned type of a width in bytes, and that of another type.
template <int BYTES>
using Unsigned = Conditional<BYTES == 1, u8, Conditional<BYTES == 2, u16,
                 Conditional<BYTES == 4, u32, Conditional<BYTES == 8, u64, uint4>>>>;
template <class T> using Bits = Unsigned<sizeof(T)>;

// N elements that load and store as one instruction, up to 16 bytes. Their address must be aligned to their size.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class To, class From> __device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T> __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <class T> __device__ __forceinline__ int bit_length(T value) {
  if constexpr (sizeof(T) == 8) return 64 - __clzll(value);
  else return 32 - __clz(value);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % WARP; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / WARP; }
__device__ __forceinline__ u32 lanes_below() { return (1u << lane_index()) - 1; }
__device__ __forceinline__ i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ i64 threads_in_grid() { return i64(gridDim.x) * blockDim.x; }

#ifdef __CUDA_ARCH__
// The `shared` bytes of the launch, aligned to 16.
template <class T> __device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}
#endif

}  // namespace ks
