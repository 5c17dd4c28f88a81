// Concurrent insertion by compare-and-swap, with the result of a sequential loop over the batch. Duplicates of a key
// meet in its cell, where atomics either add their values or elect one by position. The values of free cells are zero.
#pragma once
#include "hashing/cuda/compact.cuh"
#include "hashing/cuda/elementwise.cuh"

namespace ks::hashing {

// Does LAST where a value and its mark are one word, so that an atomic maximum keeps the last. It takes one pass, from
// the end so that losers seldom need an atomic.
template <class T>
__device__ __forceinline__ void overwrite(const T& table, const Call& call, const typename T::Batch& batch,
                                          const Source<typename T::Value>& values, u8* won, const Scratch& scratch) {
  i64 n = batch.size;
  u32 added = 0;
  for_each_key<true, T>(call, batch, [&](i64 i, bool live, u64 tag) {
    if (!live || !batch.has(i)) return;
    u64 mine = u64(mark_for<LAST>(call, i, n)) << 32 | values[i];
    Claimed claimed = table.slots.claim(tag, mine);
    if (claimed.payload < mine) red_max(&table.slots.at[claimed.slot].payload, mine);
    added += claimed.fresh;
    if (won) scratch.where[i] = claimed.slot;
  });
  add_block_sum(&table.header->count, added);
  if (!won) return;
  call.sync();
  grid_stride(n, [&](i64 i) {
    won[i] = batch.has(i) && *table.mark_of(scratch.where[i]) == mark_for<LAST>(call, i, n);
  });
}

// Does every reduction that keeps one position's value, though MINIMUM and MAXIMUM only for scalars. Positions stand
// for election through the cell's mark, and the winner writes last. `where` holds twice the cell, plus one if fresh.
template <Reduce REDUCE, class T>
__device__ __forceinline__ void elect(const T& table, const Call& call, const typename T::Batch& batch,
                                      const Source<typename T::Value>& values, u8* won, const Scratch& scratch) {
  using V = typename T::ValueType;
  using Value = typename T::Value;
  constexpr bool COMPARES = REDUCE == MINIMUM || REDUCE == MAXIMUM, SCALAR = T::VALUES == 1;
  i64 n = batch.size;

  // A fresh position brings its value along, and also its mark where that costs no second access.
  u32 repeated = 0;
  auto first = [&](i64 i) { return T::PACKED ? u64(mark_for<REDUCE>(call, i, n)) << 32 | values[i] : values[i]; };
  claim_cells<REDUCE == LAST>(table, call, batch, scratch, first, [&](i64 i, i64 cell, bool fresh) {
    scratch.where[i] = 2 * cell + fresh;
    if (won) won[i] = fresh;
    if (T::IN_ROWS && fresh) {
      *table.mark_of(cell) = mark_for<REDUCE>(call, i, n);
      if (SCALAR) *table.value_in(cell) = values[i];
    }
    repeated += cell != NONE && !fresh;
  });
  add_block_sum(&scratch.tallies->repeated, repeated);
  call.sync();
  bool contested = scratch.tallies->repeated;
  if (SCALAR && !contested) return;
  if (!T::IN_ROWS && !T::PACKED && table.header->count > call.count) {
    grid_stride(n, [&](i64 i) {
      if (i64 where = scratch.where[i]; where % 2 == 1) *table.mark_of(where / 2) = mark_for<REDUCE>(call, i, n);
    });
    call.sync();
  }

  auto for_each_challenger = [&](auto visit) {
    auto position = [&](u32 turn) { return REDUCE == LAST ? n - 1 - turn : turn; };
    after_scouts(n, [&](u32 turn) { return scratch.where[position(turn)] + 2; }, [&](u32 turn, bool live) {
      i64 where = live ? scratch.where[position(turn)] : NONE;
      if (where >= 0 && where % 2 == 0) visit(position(turn), where / 2);
    });
    call.sync();
  };
  if constexpr (COMPARES) {
    // A strictly better value takes the cell, and leaves a mark that any position with an equal value will beat.
    for_each_challenger([&](i64 i, i64 cell) {
      Value value = values[i];
      auto better = [&](Value old) { return merit<V, REDUCE>(value) < merit<V, REDUCE>(old) ? value : old; };
      if (atomic_update(table.value_in(cell), better)) *table.mark_of(cell) = call.clock + 1;
    });
  }
  // Equal values have equal bits, but for zeros and NaNs: which of the others came first matters only to `won`.
  auto stands = [&](i64 i) { return !COMPARES || won || has_twins<V>(values[i]); };
  // In rows, the fresh position is the first, so FIRST is decided.
  if (contested && !(REDUCE == FIRST && T::IN_ROWS)) {
    for_each_challenger([&](i64 i, i64 cell) {
      if (!stands(i)) return;
      const u32 mark = load_cached(table.mark_of(cell)), mine = mark_for<REDUCE>(call, i, n);
      const bool loses = mark > mine || (REDUCE != LAST && mark <= call.clock) ||
                         (COMPARES && ordered<V>(values[i]) != ordered<V>(*table.value_in(cell)));
      if (loses) scratch.where[i] = NONE;  // This spares the last pass a random access.
      else red_max(table.mark_of(cell), mine);
    });
  }
  grid_stride(n * T::VALUES, [&](i64 element) {
    i64 i = element / T::VALUES, where = scratch.where[i];
    if (where < 0 || !stands(i) || (SCALAR && where % 2 && !won)) return;
    bool wins = !contested || *table.mark_of(where / 2) == mark_for<REDUCE>(call, i, n);
    if (wins && !(SCALAR && where % 2)) table.value_in(where / 2)[element % T::VALUES] = values[element];
    if (won && element % T::VALUES == 0) won[i] = wins;
  });
}

template <Reduce REDUCE, class T>
__device__ __forceinline__ void insert_directly(const T& table, const Call& call, const typename T::Batch& batch,
                                                const Source<typename T::Value>& values, u8* won,
                                                const Scratch& scratch) {
  constexpr bool HALVES = REDUCE == SUM && is_half<typename T::ValueType>;
  if constexpr (T::COMPACT && HALVES) add_halves_in_place(table, call, batch, values, scratch);
  else if constexpr (T::COMPACT && REDUCE != SUM) elect_in_place<REDUCE>(table, call, batch, values, won, scratch);
  else if constexpr (HALVES) add_halves(table, call, batch, values, scratch);
  else if constexpr (REDUCE == SUM) accumulate(table, call, batch, values, scratch);
  else if constexpr (REDUCE > SUM && T::VALUES > 1) compare_vectors<REDUCE>(table, call, batch, values, scratch);
  else if constexpr (REDUCE == LAST && T::PACKED) overwrite(table, call, batch, values, won, scratch);
  else elect<REDUCE>(table, call, batch, values, won, scratch);
}

template <class T> struct InsertArguments { KS_FIELDS(hashing, InsertArguments) };

// Which arguments are copied and which are read in place was chosen for the fewest register spills.
template <class T, Reduce REDUCE>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) insert(const __grid_constant__ InsertArguments<T> arguments) {
  const auto& table = arguments.table;
  const auto scratch = arguments.scratch;
  const auto& values = arguments.values;
  Call call = begin_call(table, arguments.batch, scratch);
  const auto batch = enforce_capacity(table, call, arguments.batch, scratch);
  insert_directly<REDUCE>(table, call, batch, values, arguments.won, scratch);
}

}  // namespace ks::hashing
