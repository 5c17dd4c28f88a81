// Atomic updates of global memory. A thread does not wait for those named after PTX's `red`. In a kernel with a grid
// barrier, the compiler would fetch the result of `atomicMax` and its kin even where it is unused.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

#ifdef __CUDA_ARCH__
#define KS_RED(name, Type, instruction, constraint, plain)                                          \
  __device__ __forceinline__ void name(Type* word, Type value) {                                    \
    asm volatile("red.global." instruction " [%0], %1;" ::"l"(word), constraint(value) : "memory"); \
  }
#else
#define KS_RED(name, Type, instruction, constraint, plain) \
  inline void name(Type* word, Type value) { plain(word, value); }
#endif

KS_RED(red_add, u32, "add.u32", "r", atomicAdd)
KS_RED(red_add, u64, "add.u64", "l", atomicAdd)
KS_RED(red_add, f32, "add.f32", "f", atomicAdd)
KS_RED(red_add, f64, "add.f64", "d", atomicAdd)
KS_RED(red_max, u32, "max.u32", "r", atomicMax)
KS_RED(red_max, u64, "max.u64", "l", atomicMax)
KS_RED(red_or, u32, "or.b32", "r", atomicOr)
KS_RED(red_xor, u32, "xor.b32", "r", atomicXor)
#undef KS_RED

// Reads a word that other threads may be changing, perhaps from the multiprocessor's cache, and so stale. The load is a
// weak one. With `__ldca`, the compiler takes a loop around it for a spin lock, and lets the warp's lanes drift apart.
template <class Word> __device__ __forceinline__ Word load_cached(const Word* word) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(word));
  return *word;
#else
  return __ldca(word);
#endif
}

// Skips the atomic if a cached read shows that it would change nothing. The word may only rise meanwhile.
template <class Word> __device__ __forceinline__ void raise_to(Word* word, Word value) {
  if (load_cached(word) < value) red_max(word, value);
}

// Replaces `*cell` by `change(*cell)` atomically, and says whether that changed it. A cell under 4 bytes goes through
// the word around it. The first read may be stale, so a `change` that keeps a value must keep all later ones too.
template <class Value, class Change> __device__ __forceinline__ bool atomic_update(Value* cell, Change change) {
  using Word = Conditional<sizeof(Value) == 8, u64, u32>;
  int offset = reinterpret_cast<u64>(cell) % sizeof(Word);
  Word* address = reinterpret_cast<Word*>(reinterpret_cast<u8*>(cell) - offset);
  for (Word word = load_cached(address);;) {
    Value old = word >> 8 * offset, changed = change(old);
    if (changed == old) return false;
    Word seen = atomicCAS(address, word, word ^ Word(old ^ changed) << 8 * offset);
    if (seen == word) return true;
    word = seen;
  }
}

}  // namespace ks
