// Stream compaction of the slots of a table whose tags identify its keys. The hash is inverted to recover each key.
#pragma once
#include "hashing/cuda/table.cuh"

namespace ks::hashing {

template <class T, class SortKey> struct ListArguments { KS_FIELDS(hashing, ListArguments) };

// Lists the sort keys in any order. K is the type of a key's elements. Each warp reserves its run through an atomic.
template <class T, class K, class SortKey>
__global__ void __launch_bounds__(PLAIN_THREADS) list_sort_keys(const ListArguments<T, SortKey> arguments) {
  const auto table = arguments.table;
  i64 slot = thread_in_grid();
  Slot entry = slot < table.slots.size + SPARE_SLOTS ? Slot(table.slots.at[slot]) : Slot{0, 0};
  u32 taken = __ballot_sync(ALL_LANES, entry.tag != 0);
  u64 first = lane_index() == 0 && taken ? atomicAdd(arguments.listed, u64(__popc(taken))) : 0;
  i64 to = __shfl_sync(ALL_LANES, first, 0) + __popc(taken & lanes_below());
  if (!entry.tag) return;
  i64 spare = slot - table.slots.size;
  u64 tag = spare >= 0 ? u64(spare / 2) << 60 : table.slots.whole_tag(slot / REGION, entry.tag);
  u64 word = T::word_of_tag(tag, table.header->seed);
  SortKey sort_key = 0;
  for (int k = 0; k < T::KEYS; ++k)
    sort_key |= SortKey(ordered<K>(word >> 8 * sizeof(K) * k)) << 8 * sizeof(K) * (T::KEYS - 1 - k);
  arguments.sort_keys[to] = sort_key;
}

// A thread reads its sort key before it writes its key, so the two arrays may be one if they are as wide.
template <class T, class K, class SortKey>
__global__ void __launch_bounds__(PLAIN_THREADS) decode_sort_keys(const ListArguments<T, SortKey> arguments) {
  Bits<K>* keys = arguments.keys;
  i64 i = thread_in_grid();
  if (i >= arguments.length) return;
  SortKey sort_key = arguments.sort_keys[i];
  for (int k = 0; k < T::KEYS; ++k)
    keys[i * T::KEYS + k] = canonical<K>(from_ordered<K>(sort_key >> 8 * sizeof(K) * (T::KEYS - 1 - k)));
}

}  // namespace ks::hashing
