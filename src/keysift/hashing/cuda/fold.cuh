// Sort-based reduction by key, for sums of floats in the batch's order. `locate` finds the cells, a stable sort
// orders the positions by cell, and `fold` reduces each run of equal cells.
#pragma once
#include "hashing/cuda/cells.cuh"

namespace ks::hashing {

template <class T> struct FoldArguments { KS_FIELDS(hashing, FoldArguments) };

// Leaves the cell of each position in `scratch.where`, making cells for new keys.
template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) locate(const __grid_constant__ FoldArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& scratch = arguments.scratch;
  Call call = begin_call(table, arguments.batch, scratch);
  const auto batch = enforce_capacity(table, call, arguments.batch, scratch);
  claim_cells(table, call, batch, scratch, [&](i64 i, i64 cell, bool) { scratch.where[i] = cell; });
}

// Calls `take(value)` for one column of the run of equal cells that begins at `start`, with several loads in flight.
template <class T, class Take>
__device__ __forceinline__ void walk_run(const i64* cells, const u32* positions, i64 n, i64 start, int column,
                                         const Source<typename T::Value>& values, Take take) {
  constexpr int AHEAD = FOLD_AHEAD;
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

// One thread owns each element of each cell.
template <class T>
__global__ void __launch_bounds__(PLAIN_THREADS) fold(const __grid_constant__ FoldArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto& values = arguments.values;
  const i64 n = arguments.batch.size, *cells = arguments.scratch.where;
  const u32* positions = arguments.positions;
  using V = typename T::ValueType;
  using Value = typename T::Value;
  grid_stride(n * T::VALUES, [&](i64 element) {
    i64 start = element / T::VALUES, cell = cells[start];
    if (cell == NONE || (start && cells[start - 1] == cell)) return;
    int column = element % T::VALUES;
    Value* target = table.value_in(cell) + column;
    auto sum = widen<V>(*target);
    walk_run<T>(cells, positions, n, start, column, values, [&](Value value) { sum += widen<V>(value); });
    *target = narrow<V>(sum);
  });
}

}  // namespace ks::hashing
