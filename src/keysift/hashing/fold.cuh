// Reductions that need the batch's order: `locate`, a stable sort of the positions by cell, then `fold`.
#pragma once
#include "hashing/insert.cuh"
#include "cuda/include/half.cuh"

template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) locate(T table, typename T::Batch batch, Scratch scratch) {
  Call call = begin_call(table, batch.size, scratch);
  batch = admit(table, call, batch, scratch);
  claim_cells(table, call, batch, scratch, [&](i64 i, i64 cell, bool) { scratch.where[i] = cell; });
}

// Calls `take(value)` for one column of the run of equal cells that begins at `start`, with several loads in flight.
template <class T, class Take>
__device__ __forceinline__ void walk_run(const i64* cells, const u32* positions, i64 n, i64 start, int column,
                                         const Source<typename T::Value>& values, Take take) {
  constexpr int AHEAD = 16;
  auto value_at = [&](i64 j) { return values[i64(positions[j]) * T::VALUES + column]; };
  i64 cell = cells[start], j = start;
  for (; j + AHEAD <= n && cells[j + AHEAD - 1] == cell; j += AHEAD) {
    typename T::Value loaded[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) loaded[k] = value_at(j + k);
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) take(loaded[k]);
  }
  for (; j < n && cells[j] == cell; ++j) take(value_at(j));
}

// One thread owns each element of each cell. Sums are of floats; MINIMUM and MAXIMUM are of vectors, so of rows.
template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(256) fold(T table, const Tallies* tallies, const i64* cells, const u32* positions,
                                            i64 n, Source<typename T::Value> values) {
  using V = typename T::ValueType;
  using Value = typename T::Value;
  for_each(n * T::VALUES, [&](i64 element) {
    i64 start = element / T::VALUES, cell = cells[start];
    if (cell == NONE || (start && cells[start - 1] == cell)) return;
    int column = element % T::VALUES;
    Value* target = table.value_in(cell) + column;
    if constexpr (REDUCE == SUM) {
      auto widen = [](Value bits) {
        if constexpr (sizeof(V) == 8) return bit_cast<f64>(bits);
        else return to_f32(bit_cast<V>(bits));
      };
      auto sum = widen(*target);
      walk_run<T>(cells, positions, n, start, column, values, [&](Value value) { sum += widen(value); });
      if (sum != sum) *target = Value(~SIGN_BIT<V>);
      else if constexpr (sizeof(V) == 8) *target = bit_cast<Value>(sum);
      else *target = bit_cast<Value>(from_f32<V>(sum));
    } else {
      Value best = cell < i64(tallies->old_count) ? *target : values[i64(positions[start]) * T::VALUES + column];
      walk_run<T>(cells, positions, n, start, column, values, [&](Value value) {
        if (merit<V, REDUCE>(value) < merit<V, REDUCE>(best)) best = value;
      });
      *target = best;
    }
  });
}
