// As much of CUDA C++ as keysift's kernels use, for a host compiler.
#pragma once
#include "scheduler.h"

#define __global__ static
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static thread_local
#define threadIdx (emulator::position().thread)
#define blockIdx (emulator::position().block)
#define blockDim (emulator::position().block_size)
#define gridDim (emulator::position().grid_size)
#define memcpy __builtin_memcpy
using size_t = unsigned long;
extern "C" int printf(const char*, ...);

#define VECTORS(name, T)                                                       \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct alignas(16) name##4 { T x, y, z, w; };                                \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
#undef VECTORS

namespace emulator {
template <class T> struct Exactly { using type = T; };
template <class T> using Same = typename Exactly<T>::type;

template <class To, class From> To reinterpret(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

inline int lane() { return threadIdx.x % 32; }

template <class T> auto shuffle(unsigned mask, T value, int source) {
  auto promoted = +value;
  return reinterpret<decltype(promoted)>(collective(SHUFFLE, mask, reinterpret<Word>(promoted), source));
}

template <class T> T reduce(Collective kind, unsigned mask, T value) {
  unsigned bias = T(-1) < 0 && kind != SUM ? 0x80000000u : 0;
  return T(collective(kind, mask, unsigned(value) ^ bias) ^ bias);
}

template <class T, class Change> T atomic(T* address, Change change) {
  maybe_give_way();
  T old = *static_cast<volatile T*>(address), changed;
  do changed = change(old);
  while (!__atomic_compare_exchange(address, &old, &changed, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
  return old;
}

alignas(128) static thread_local char dynamic_memory[228 << 10];
extern "C" char* anchor() { return dynamic_memory; }

template <class Arguments> void call(void (*kernel)(Arguments), const Word* words) {
  static_assert(alignof(Arguments) == 8, "a kernel's one parameter is a struct of 64-bit words");
  kernel(*reinterpret_cast<const Arguments*>(words));
}
template <class Arguments> constexpr int bytes_of(void (*)(Arguments)) { return sizeof(Arguments); }
}  // namespace emulator

#define EXPORT_KERNEL(index, ...)                                                                      \
  extern "C" void kernel_##index(const emulator::Word* words) { emulator::call(&__VA_ARGS__, words); } \
  extern "C" int bytes_##index() { return emulator::bytes_of(&__VA_ARGS__); }

// The twins of what base.cuh and sync.cuh write in PTX.
template <class T> T* dynamic_shared() { return reinterpret_cast<T*>(emulator::dynamic_memory); }
inline void spin() { emulator::give_way(); }
inline unsigned load_acquire(const unsigned* address) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
inline int cluster_rank() { return emulator::position().cluster_rank; }
inline int cluster_size() { return emulator::position().cluster_size; }
inline void cluster_sync() { emulator::cluster_barrier(); }
template <class T> T* cluster_map(T* shared, int rank) { return static_cast<T*>(emulator::in_block(shared, rank)); }
inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

inline void __syncthreads() { emulator::block_barrier(0); }
inline int __syncthreads_count(int vote) { return emulator::block_barrier(vote); }
inline int __syncthreads_or(int vote) { return emulator::block_barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::block_barrier(!vote) == 0; }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __nanosleep(unsigned) { spin(); }
inline void __trap() { emulator::fail("__trap"); }

inline unsigned __activemask() { return 1u << emulator::lane(); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::collective(emulator::BALLOT, mask, vote); }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::collective(emulator::MATCH, mask, emulator::reinterpret<emulator::Word>(value));
}
template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T> auto __shfl_up_sync(unsigned mask, T value, int step, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() - (emulator::lane() % width >= step ? step : 0));
}
template <class T> auto __shfl_down_sync(unsigned mask, T value, int step, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() + (emulator::lane() % width + step < width ? step : 0));
}
template <class T> auto __shfl_xor_sync(unsigned mask, T value, int flip, int = 32) {
  return emulator::shuffle(mask, value, emulator::lane() ^ flip);
}
template <class T> T __reduce_add_sync(unsigned mask, T value) { return emulator::reduce(emulator::SUM, mask, value); }
template <class T> T __reduce_min_sync(unsigned mask, T value) { return emulator::reduce(emulator::MINIMUM, mask, value); }
template <class T> T __reduce_max_sync(unsigned mask, T value) { return emulator::reduce(emulator::MAXIMUM, mask, value); }
inline unsigned __reduce_and_sync(unsigned mask, unsigned value) { return emulator::reduce(emulator::AND, mask, value); }
inline unsigned __reduce_or_sync(unsigned mask, unsigned value) { return emulator::reduce(emulator::OR, mask, value); }

#define ATOMIC(name, changed)                                                    \
  template <class T> T name(T* address, emulator::Same<T> value) {               \
    return emulator::atomic(address, [&](T old) { return T(changed); });         \
  }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicMin, value < old ? value : old) ATOMIC(atomicMax, old < value ? value : old)
ATOMIC(atomicAnd, old & value) ATOMIC(atomicOr, old | value) ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC
template <class T> T atomicCAS(T* address, emulator::Same<T> expected, emulator::Same<T> desired) {
  emulator::maybe_give_way();
  __atomic_compare_exchange(address, &expected, &desired, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return expected;
}

#define LOAD(name) template <class T> T name(const T* address) { asm volatile("" ::: "memory"); return *address; }
#define STORE(name) template <class T> void name(T* address, emulator::Same<T> value) { *address = value; }
LOAD(__ldg) LOAD(__ldcg) LOAD(__ldca) LOAD(__ldcs) LOAD(__ldlu) LOAD(__ldcv) STORE(__stcg) STORE(__stcs) STORE(__stwt)
#undef LOAD
#undef STORE

template <class A, class B> auto min(A a, B b) { using T = decltype(a + b); return T(b) < T(a) || a != a ? T(b) : T(a); }
template <class A, class B> auto max(A a, B b) { using T = decltype(a + b); return T(a) < T(b) || a != a ? T(b) : T(a); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned __float_as_uint(float x) { return emulator::reinterpret<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::reinterpret<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::reinterpret<float>(x); }
inline float __int_as_float(int x) { return emulator::reinterpret<float>(x); }
inline double __longlong_as_double(long long x) { return emulator::reinterpret<double>(x); }
inline long long __double_as_longlong(double x) { return emulator::reinterpret<long long>(x); }
extern "C" {
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), fabsf(float), rintf(float), floorf(float),
    ceilf(float), sqrtf(float), exp2f(float), log2f(float), ldexpf(float, int);
double fma(double, double, double), floor(double), ceil(double), sqrt(double);
}
inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __ull2float_rn(unsigned long long x) { return x; }
inline unsigned __float2uint_rz(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(x) : 0; }
inline unsigned long long __float2ull_rz(float x) { return x >= 0x1p64f ? ~0ull : x > 0 ? (unsigned long long)x : 0; }
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
