// Reads. Nothing writes the table meanwhile.
#pragma once
#include "hashing/table.cuh"

// One thread finds each key; a warp then copies the vectors of its 32 keys together. Either output may be null.
// `missing` is for all keys alike, unless `for_each_key`.
template <class T, bool FROZEN>
__global__ void __launch_bounds__(256) lookup(T table, typename T::Batch batch, Source<typename T::Value> missing,
                                              i64 for_each_key, typename T::Value* values, u8* found) {
  using Value = typename T::Value;
  i64 i = thread_in_grid();
  Found entry = {NONE, 0};
  if (i < batch.size && batch.has(i))
    entry = table.template find<FROZEN>(batch[i], T::tag_of(batch[i], table.header->seed));
  bool present = entry.slot != NONE;
  if (found && i < batch.size) found[i] = present;
  if (!values) return;

  i64 row = present ? row_of_payload(entry.payload) : NONE;
  if constexpr (T::VALUES > 1) {
    i64 first = i - lane_index();
#pragma unroll 4
    for (i64 element = lane_index(); element < i64(WARP) * T::VALUES; element += WARP) {
      i64 from = __shfl_sync(ALL_LANES, row, int(element / T::VALUES)), to = first * T::VALUES + element;
      if (to >= batch.size * T::VALUES) continue;
      i64 column = element % T::VALUES;
      values[to] = from == NONE ? missing[for_each_key ? to : column] : table.value_in(from)[column];
    }
  } else if (i < batch.size) {
    if (!present) values[i] = missing[i];
    else if (T::VALUES == 0) values[i] = Value(row);
    else values[i] = T::IN_ROWS ? *table.value_in(row) : Value(entry.payload);
  }
}
