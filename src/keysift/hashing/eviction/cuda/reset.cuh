// Starts the rows of new keys afresh in a matrix, such as an embedding or its optimizer's state. cpu/reset.py gives the
// same bits. A warp looks at 32 positions, and writes their new rows in turn. No row is new at two positions.
#pragma once
#include "cuda/include/half.cuh"
#include "cuda/include/philox.cuh"
#include "hashing/eviction/cuda/arguments.py.cuh"

namespace ks::hashing {

template <class Number> struct ResetArguments { KS_FIELDS(hashing, ResetArguments) };

template <class Number> __global__ void reset_rows(const ResetArguments<Number> arguments) {
  i64 i = thread_in_grid(), width = arguments.width;
  bool is_new = i < arguments.length && arguments.is_new[i];
  i64 own_row = is_new ? arguments.rows[i] : 0;
  u64 own_key = is_new && arguments.keys ? arguments.keys[i] : 0;
  for (u32 lanes = __ballot_sync(ALL_LANES, is_new); lanes; lanes &= lanes - 1) {
    Number* row = arguments.matrix + __shfl_sync(ALL_LANES, own_row, __ffs(lanes) - 1) * width;
    u64 key = __shfl_sync(ALL_LANES, own_key, __ffs(lanes) - 1);
    for (i64 pair = lane_index(); 2 * pair < width; pair += WARP) {
      u64 bits = arguments.keys ? philox(arguments.seed, key, pair, 0) : 0;
      for (i64 column = 2 * pair; column < min(2 * pair + 2, width); ++column, bits >>= 32) {
        f64 value = arguments.number;
        if (arguments.keys) value = f32(i32(bits) >> 7 | 1) * 0x1p-24f * f32(value);
        if constexpr (sizeof(Number) == 8) row[column] = value;
        else row[column] = from_f32<Number>(value);
      }
    }
  }
}

}  // namespace ks::hashing
