// Reductions in which each element of a value goes its own way, by atomics: sums, and minima and maxima of vectors.
#pragma once
#include "hashing/cuda/cells.cuh"

namespace ks::hashing {

// Calls `visit(position, pick(position), column, value)` for each element of the positions for which `pick` is not
// negative. With long vectors, a warp picks among many positions at once, and then visits each with all its lanes.
template <class T, class Pick, class Visit>
__device__ __forceinline__ void for_each_element(i64 n, const Source<typename T::Value>& values, Pick pick,
                                                 Visit visit) {
  constexpr i64 WIDTH = T::VALUES, PIECES = ceil_div<i64>(WIDTH, COLUMNS_PER_WARP);
  if constexpr (WIDTH < WARP) {
    grid_stride(n * WIDTH, [&](i64 element) {
      i64 i = element / WIDTH, picked = pick(i);
      if (picked >= 0) visit(i, picked, element % WIDTH, values[element]);
    });
  } else {
    i64 warps = threads_in_grid() / WARP, pieces = n * PIECES, span = min(ceil_div(pieces, warps), i64(WARP));
    for (i64 first = rank_in_grid() / WARP * span; first < pieces; first += warps * span) {
      i64 own = first + lane_index(), picked = lane_index() < span && own < pieces ? pick(own / PIECES) : NONE;
      if (picked >= 0 && values.index_bits) {
        i64 begin = own % PIECES * COLUMNS_PER_WARP, end = min(begin + COLUMNS_PER_WARP, WIDTH);
        for (i64 column = begin; column < end; column += 128 / sizeof(typename T::Value))
          prefetch(values.data + own / PIECES * WIDTH + column);
      }
      for (u32 lanes = __ballot_sync(ALL_LANES, picked >= 0); lanes; lanes &= lanes - 1) {
        int lane = __ffs(lanes) - 1;
        i64 i = (first + lane) / PIECES, begin = (first + lane) % PIECES * COLUMNS_PER_WARP;
        i64 theirs = __shfl_sync(ALL_LANES, picked, lane), end = min(begin + COLUMNS_PER_WARP, WIDTH);
#pragma unroll 1
        for (i64 column = begin + lane_index(); column < end; column += WARP)
          visit(i, theirs, column, values[i * WIDTH + column]);
      }
    }
  }
}

template <class T>
__device__ __forceinline__ void accumulate(const T& table, const Call& call, const typename T::Batch& batch,
                                           const Source<typename T::Value>& values, const Scratch& scratch) {
  __shared__ Adder<typename T::ValueType> adder;
  adder.start();
  if constexpr (T::IN_ROWS) {
    claim_cells(table, call, batch, scratch, [&](i64 i, i64 cell, bool) {
      if (T::VALUES > 1) scratch.where[i] = cell;
      else if (cell != NONE) adder.add(table.value_in(cell), values[i]);
    });
  } else {
    // A frequent key has only one scout, so scouts leave the partial sums to the repeats that follow them.
    u32 added = 0;
    bool is_scout = true;
    for_each_key<false, T>(call, batch, [&](i64 i, bool live, u64 tag) {
      if (live && batch.has(i)) {
        const Claimed claimed = table.slots.claim(tag, 0);
        added += claimed.fresh;
        adder.add(table.value_in(claimed.slot), values[i], !is_scout);
      }
      is_scout = false;
    });
    add_block_sum(&table.header->count, added);
  }
  if constexpr (T::VALUES > 1) {
    call.sync();
    auto add = [&](i64, i64 cell, i64 column, auto value) { adder.add(table.value_in(cell) + column, value); };
    for_each_element<T>(batch.size, values, [&](i64 i) { return scratch.where[i]; }, add);
  }
  adder.finish();
}

// Returns the position that owns a cell in this call, which is whichever asks first.
template <class T> __device__ __forceinline__ u32 owner_of(const T& table, const Call& call, i64 cell, i64 i) {
  u32 seen = load_cached(table.mark_of(cell)), mine = call.clock + 1 + u32(i);
  while (seen <= call.clock) {
    u32 before = atomicCAS(table.mark_of(cell), seen, mine);
    seen = before == seen ? mine : before;
  }
  return seen - call.clock - 1;
}

// Adds 16-bit floats in float32. The other positions of a key add their values to the sums of its owner, who then adds
// those and its own value to the cell, and rounds once. Only an owner keeps its cell in `where`.
template <class T>
__device__ __forceinline__ void add_halves(const T& table, const Call& call, const typename T::Batch& batch,
                                           const Source<u16>& values, const Scratch& scratch) {
  using V = typename T::ValueType;
  __shared__ Adder<f32> adder;
  i64 n = batch.size;
  auto add = [&](i64, i64 row, i64 column, u16 value) {
    adder.add(reinterpret_cast<u32*>(scratch.sums + row * T::VALUES + column), bit_cast<u32>(widen<V>(value)));
  };
  // In rows, sums go only to the owners of keys that repeat, and `row_of` is one more than their number, or zero.
  u32 *owners = scratch.seen, *row_of = scratch.seen + n;
  adder.start();
  if constexpr (T::IN_ROWS) {
    claim_cells(table, call, batch, scratch, [&](i64 i, i64 cell, bool) { scratch.where[i] = cell, row_of[i] = 0; });
    call.sync();
    after_scouts(n, [&](u32 i) { return scratch.where[i] + 1; }, [&](i64 i, bool live) {
      if (!live) return;
      u32 owner = owners[i] = scratch.where[i] == NONE ? i : owner_of(table, call, scratch.where[i], i);
      if (owner != i && !load_cached(row_of + owner) && !atomicCAS(row_of + owner, 0u, 1u))
        row_of[owner] = 1 + atomicAdd(&scratch.tallies->repeated, 1ull);
    });
    call.sync();
    grid_stride(scratch.tallies->repeated * T::VALUES, [&](i64 element) { scratch.sums[element] = 0; });
    grid_stride(n, [&](i64 i) {
      if (owners[i] != i) scratch.where[i] = pending(row_of[owners[i]] - 1);
    });
    call.sync();
    for_each_element<T>(n, values, [&](i64 i) { return pending(scratch.where[i]); }, add);
  } else {
    grid_stride(n, [&](i64 i) { scratch.sums[i] = 0; });
    call.sync();
    claim_cells(table, call, batch, scratch, [&](i64 i, i64 cell, bool) {
      u32 owner = cell == NONE ? i : owner_of(table, call, cell, i);
      scratch.where[i] = owner == i ? cell : NONE;
      if (owner != i) add(i, owner, 0, values[i]);
    });
  }
  adder.finish();
  call.sync();
  for_each_element<T>(n, values, [&](i64 i) { return scratch.where[i]; }, [&](i64 i, i64 cell, i64 column, u16 value) {
    i64 row = T::IN_ROWS ? i64(row_of[i]) - 1 : i;
    f32 others = row == NONE ? 0 : scratch.sums[row * T::VALUES + column];
    f32 sum = widen<V>(table.value_in(cell)[column]) + widen<V>(value);
    table.value_in(cell)[column] = narrow<V>(others == 0 ? sum : sum + others);
  });
}

// Sets bits of a word that many threads set alike.
__device__ __forceinline__ void set_bits(u64* word, u64 bits) {
  if (bits && bits & ~__ldcg(word)) atomicOr(word, bits);
}

// Does MINIMUM and MAXIMUM of vectors. A new key starts from its first value, and better elements then take their
// places by atomics. Zeros and NaNs come last, because the earliest of equal ones must win. If their bits differ, they
// go in rounds, in which each row takes those of the earliest position that still has a better one. `where` holds twice
// the row, plus one if fresh, and `seen` the last round in which a position had a better zero or NaN.
template <Reduce REDUCE, class T>
__device__ __forceinline__ void compare_vectors(const T& table, const Call& call, const typename T::Batch& batch,
                                                const Source<typename T::Value>& values, const Scratch& scratch) {
  using V = typename T::ValueType;
  using Value = typename T::Value;
  __shared__ Combiner<Comparing<V, REDUCE>> combiner;
  Tallies* tallies = scratch.tallies;
  i64 n = batch.size;
  auto beats = [](Value value, Value held) { return merit<V, REDUCE>(value) < merit<V, REDUCE>(held); };
  auto row_if = [&](i64 i, bool wanted) { return wanted ? scratch.where[i] >> 1 : NONE; };
  auto for_each_better = [&](auto wanted, auto visit) {
    auto pick = [&](i64 i) { return row_if(i, wanted(i)); };
    for_each_element<T>(n, values, pick, [&](i64 i, i64 row, i64 column, Value value) {
      if (Value* cell = table.value_in(row) + column; beats(value, load_cached(cell))) visit(i, row, cell, value);
    });
  };

  combiner.start();
  claim_cells(table, call, batch, scratch, [&](i64 i, i64 row, bool fresh) {
    scratch.where[i] = 2 * row + fresh, scratch.seen[i] = 0;
  });
  call.sync();
  if (tallies->added) {
    auto store = [&](i64, i64 row, i64 column, Value value) { table.value_in(row)[column] = value; };
    for_each_element<T>(n, values, [&](i64 i) { return row_if(i, scratch.where[i] & 1); }, store);
    call.sync();
  }
  u32 zero_signs = 0;
  Value nan_ones = 0, nan_zeros = 0;
  for_each_better([&](i64 i) { return !(scratch.where[i] & 1); }, [&](i64 i, i64, Value* cell, Value value) {
    if (!has_twins<V>(value)) return combiner.add(cell, value);
    scratch.seen[i] = 1;
    if (Value(value << 1)) nan_ones |= value, nan_zeros |= ~value;
    else zero_signs |= value ? 2 : 1;
  });
  combiner.finish();
  if constexpr (is_float<V>) {
    set_bits(&tallies->zero_signs, zero_signs), set_bits(&tallies->nan_ones, nan_ones);
    set_bits(&tallies->nan_zeros, nan_zeros);
    call.sync();
    if (!tallies->zero_signs && !tallies->nan_ones) return;
    if (tallies->zero_signs != 3 && !(tallies->nan_ones & tallies->nan_zeros)) {
      return for_each_better([&](i64 i) { return scratch.seen[i]; }, [&](i64, i64, Value* cell, Value value) {
        atomic_update(cell, [&](Value old) { return beats(value, old) ? value : old; });
      });
    }
    for (u32 round = 2;; ++round) {
      bool any = false;
      for_each_better([&](i64 i) { return scratch.seen[i] >= round - 1; }, [&](i64 i, i64 row, Value*, Value) {
        raise_to(table.mark_of(row), mark_for<FIRST>(call, i, n));
        scratch.seen[i] = round, any = true;
      });
      if (__syncthreads_or(any) && threadIdx.x == 0) tallies->round = round;
      call.sync();
      if (tallies->round != round) return;
      auto wins = [&](i64 i) {
        return scratch.seen[i] == round && *table.mark_of(scratch.where[i] >> 1) == mark_for<FIRST>(call, i, n);
      };
      for_each_better(wins, [&](i64, i64, Value* cell, Value value) { *cell = value; });
      call.sync();
      grid_stride(n, [&](i64 i) {
        if (wins(i)) *table.mark_of(scratch.where[i] >> 1) = 0;
      });
      call.sync();
    }
  }
}

}  // namespace ks::hashing
