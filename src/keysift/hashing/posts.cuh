// Atomic updates of global memory that the thread does not wait for. In a kernel with a grid barrier, the compiler
// would fetch the result of `atomicMax` and its kin even where it is unused.
#pragma once
#include "cuda/include/base.cuh"

#ifdef __CUDA_ARCH__
#define POST(name, Type, instruction, constraint, plain)                                            \
  __device__ __forceinline__ void name(Type* word, Type value) {                                    \
    asm volatile("red.global." instruction " [%0], %1;" ::"l"(word), constraint(value) : "memory"); \
  }
#else
#define POST(name, Type, instruction, constraint, plain) \
  inline void name(Type* word, Type value) { plain(word, value); }
#endif

POST(post_add, u32, "add.u32", "r", atomicAdd)
POST(post_add, u64, "add.u64", "l", atomicAdd)
POST(post_add, f32, "add.f32", "f", atomicAdd)
POST(post_add, f64, "add.f64", "d", atomicAdd)
POST(post_max, u32, "max.u32", "r", atomicMax)
POST(post_max, u64, "max.u64", "l", atomicMax)
POST(post_or, u32, "or.b32", "r", atomicOr)
POST(post_xor, u32, "xor.b32", "r", atomicXor)
#undef POST
