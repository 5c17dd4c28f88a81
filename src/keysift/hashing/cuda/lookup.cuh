// Lookup by linear probing. Nothing writes the table meanwhile, and each output element has one writer.
#pragma once
#include "cuda/include/sync.cuh"
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

template <class T> struct LookupArguments { KS_FIELDS(hashing, LookupArguments) };

// One thread finds each key; a warp then copies the vectors of its 32 keys together.
template <class T, bool FROZEN>
__global__ void __launch_bounds__(PLAIN_THREADS) lookup(const LookupArguments<T> arguments) {
  const auto table = arguments.table;
  const auto batch = arguments.batch;
  const auto missing = arguments.missing;
  using Value = typename T::Value;
  Value* values = arguments.values;
  i64 i = thread_in_grid();
  pdl_wait();
  pdl_launch_dependents();
  Found entry = {NONE, 0};
  if (i < batch.size && batch.has(i))
    entry = table.template find<FROZEN>(batch[i], T::tag_of(batch[i], table.header->seed));
  bool present = entry.slot != NONE;
  if (arguments.found && i < batch.size) arguments.found[i] = present;
  if (!values) return;

  i64 row = present ? row_of_payload(entry.payload) : NONE;
  if constexpr (T::VALUES > 1) {
    i64 first = i - lane_index();
#pragma unroll 4
    for (i64 element = lane_index(); element < i64(WARP) * T::VALUES; element += WARP) {
      i64 from = __shfl_sync(ALL_LANES, row, int(element / T::VALUES)), to = first * T::VALUES + element;
      if (to >= batch.size * T::VALUES) continue;
      i64 column = element % T::VALUES;
      values[to] = from == NONE ? missing[arguments.missing_per_key ? to : column] : table.value_in(from)[column];
    }
  } else if (i < batch.size) {
    if (!present) values[i] = missing[i];
    else if (T::VALUES == 0) values[i] = Value(row);
    else values[i] = T::IN_ROWS ? *table.value_in(row) : Value(entry.payload);
  }
}

template <class T> struct DecodeArguments { KS_FIELDS(hashing, DecodeArguments) };

// Gathers the keys of ids, a word to a thread. A negative id reads as one past the count, and gets zeros.
template <class T> __global__ void __launch_bounds__(PLAIN_THREADS) decode(const DecodeArguments<T> arguments) {
  const auto table = arguments.table;
  const i64 end = arguments.size * T::KEYS, first = i64(blockIdx.x) * DECODE_AHEAD * PLAIN_THREADS + threadIdx.x;
  const u64 count = table.header->count;
  typename T::Key words[DECODE_AHEAD];
#pragma unroll
  for (int k = 0; k < DECODE_AHEAD; ++k) {
    i64 element = min(first + k * PLAIN_THREADS, end - 1);
    u64 id = arguments.ids[element / T::KEYS];
    words[k] = id < count ? table.key_in(id)[element % T::KEYS] : 0;
  }
#pragma unroll
  for (int k = 0; k < DECODE_AHEAD; ++k)
    if (i64 element = first + k * PLAIN_THREADS; element < end) arguments.keys[element] = words[k];
}

}  // namespace ks::hashing
