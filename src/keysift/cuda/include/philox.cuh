// Counter-based random numbers. cpu/philox.py gives the same bits.
#pragma once
#include "cuda/include/base.cuh"

namespace ks {

// Returns the first 64 bits of Philox4x32-10, with the seed as its key and the rest as its counter.
__device__ __forceinline__ u64 philox(u64 seed, u64 offset, u32 row, u32 attempt) {
  u32 key0 = u32(seed), key1 = u32(seed >> 32);
  u32 a = u32(offset), b = u32(offset >> 32), c = row, d = attempt;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    u64 left = u64(a) * 0xd2511f53u, right = u64(c) * 0xcd9e8d57u;
    a = u32(right >> 32) ^ b ^ key0;
    b = u32(right);
    c = u32(left >> 32) ^ d ^ key1;
    d = u32(left);
    key0 += 0x9e3779b9u;
    key1 += 0xbb67ae85u;
  }
  return u64(b) << 32 | a;
}

}  // namespace ks
