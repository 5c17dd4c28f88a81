// Writes to compact slots, which have no marks. The positions of a key meet in the slot itself: while its state is
// BORROWED, its payload is a mark or a float32 sum. One of them puts a value and the state TAKEN back.
#pragma once
#include "hashing/cuda/cells.cuh"

namespace ks::hashing {

// Returns the word of a compact slot with another state and payload.
__device__ __forceinline__ u64 with_state(u64 word, u32 state, u32 payload) {
  return u64((u32(word >> 32) & ~CompactSlot::BORROWED) | state) << 32 | payload;
}
__device__ __forceinline__ u32 state_of(u64 word) { return u32(word >> 32) & CompactSlot::BORROWED; }

// Does what `elect` does. A position that takes a slot brings its value along, which settles a batch of new keys in one
// pass. Otherwise the positions that may win borrow the slot by an atomic maximum, which also elects one of them.
// `where` holds twice the slot, plus one if fresh, for as long as a position has something to do.
template <Reduce REDUCE, class T>
__device__ __forceinline__ void elect_in_place(const T& table, const Call& call, const typename T::Batch& batch,
                                               const Source<typename T::Value>& values, u8* won,
                                               const Scratch& scratch) {
  using V = typename T::ValueType;
  using Value = typename T::Value;
  constexpr u32 TAKEN = CompactSlot::TAKEN, CHANGED = CompactSlot::CHANGED, BORROWED = CompactSlot::BORROWED;
  constexpr bool COMPARES = REDUCE == MINIMUM || REDUCE == MAXIMUM;
  u64* words = reinterpret_cast<u64*>(table.slots.at);
  i64 n = batch.size;
  auto marked = [&](u64 word, i64 i) { return with_state(word, BORROWED, REDUCE == LAST ? i : n - i); };
  auto stands = [&](i64 i, i64 slot, u64 word) {
    if (word <= marked(word, i)) red_max(words + slot, marked(word, i));
    return word <= marked(word, i);
  };
  // Calls `stays(position, slot, fresh, word)` for the positions that are left, and drops those for which it is false.
  auto sift = [&](auto stays) {
    after_scouts(n, [&](u32 i) { return scratch.where[i] + 1; }, [&](u32 i, bool live) {
      i64 where = live ? scratch.where_at(i, n) : NONE;
      if (where >= 0 && !stays(i, where / 2, where % 2, load_cached(words + where / 2))) scratch.where[i] = NONE;
    });
    call.sync();
  };

  u32 added = 0, repeated = 0;
  bool twins = false;
  for_each_key<REDUCE == LAST, T>(call, batch, [&](i64 i, bool live, u64 tag) {
    if (!live) return;
    i64 where = NONE;
    Claimed claimed = {NONE, 0, false};
    if (batch.has(i)) {
      claimed = table.slots.claim(tag, values[i]);
      if (claimed.fresh || REDUCE != LAST || stands(i, claimed.slot, claimed.payload))
        where = 2 * claimed.slot + claimed.fresh;
      added += claimed.fresh, repeated += !claimed.fresh, twins |= COMPARES && has_twins<V>(values[i]);
    }
    scratch.where[i] = where;
    if (won) won[i] = claimed.fresh;
  });
  add_block_sum(&table.header->count, added);
  if (__syncthreads_or(repeated) && threadIdx.x == 0) scratch.tallies->repeated = 1;
  if (COMPARES && __syncthreads_or(twins) && threadIdx.x == 0) scratch.tallies->zero_signs = 1;
  call.sync();
  if (!scratch.tallies->repeated) return;
  bool any_fresh = table.header->count > call.count;

  if constexpr (REDUCE == LAST) {
    // A fresh position has won unless another has borrowed its slot.
    if (any_fresh) {
      sift([&](i64 i, i64 slot, bool fresh, u64 word) {
        if (fresh && state_of(word) == BORROWED) stands(i, slot, word);
        return state_of(word) == BORROWED;
      });
    }
  } else if constexpr (REDUCE == FIRST) {
    // Only the slots of new keys are open, and their fresh positions borrow them.
    if (!any_fresh) return;
    sift([&](i64 i, i64 slot, bool fresh, u64 word) { return !fresh || stands(i, slot, word); });
    sift([&](i64 i, i64 slot, bool fresh, u64 word) {
      return fresh || (state_of(word) == BORROWED && stands(i, slot, word));
    });
  } else {
    // The best value takes the slot. Which of the equal ones came first matters only to `won`, zeros and NaNs.
    bool elects = won || scratch.tallies->zero_signs;
    sift([&](i64 i, i64 slot, bool fresh, u64 word) {
      Value value = values[i];
      auto better = [&](Value old) { return merit<V, REDUCE>(value) < merit<V, REDUCE>(old) ? value : old; };
      if ((fresh || atomic_update(table.value_in(slot), better)) && elects)
        table.slots.at[slot].tag = with_state(word, CHANGED, 0) >> 32;
      return true;
    });
    if (!elects) return;
    sift([&](i64 i, i64, bool fresh, u64 word) {
      if (won && fresh) won[i] = false;
      return state_of(word) == CHANGED && ordered<V>(word) == ordered<V>(values[i]);
    });
    sift([&](i64 i, i64 slot, bool, u64 word) { return stands(i, slot, word); });
  }
  grid_stride(n, [&](i64 i) {
    i64 where = scratch.where_at(i, n);
    if (where < 0) return;
    u64 word = load_cached(words + where / 2);
    if (word == marked(word, i)) words[where / 2] = with_state(word, TAKEN, values[i]);
    if (won) won[i] = word == marked(word, i);
  });
}

// Does what `add_halves` does. The first position to reach a slot widens its value there, and narrows it at the end.
template <class T>
__device__ __forceinline__ void add_halves_in_place(const T& table, const Call& call, const typename T::Batch& batch,
                                                    const Source<u16>& values, const Scratch& scratch) {
  using V = typename T::ValueType;
  __shared__ Adder<f32> adder;
  u64* words = reinterpret_cast<u64*>(table.slots.at);
  adder.start();
  claim_cells(table, call, batch, scratch, [&](i64 i, i64 slot, bool) {
    scratch.where[i] = NONE;
    if (slot == NONE) return;
    f32 addend = widen<V>(values[i]);
    if (u64 word = load_cached(words + slot); state_of(word) != CompactSlot::BORROWED) {
      word = with_state(T::tag_of(batch[i], call.seed) << 32, CompactSlot::TAKEN, word);  // The read may be stale.
      u64 sum = with_state(word, CompactSlot::BORROWED, bit_cast<u32>(widen<V>(word) + addend));
      if (atomicCAS(words + slot, word, sum) == word) return void(scratch.where[i] = slot);
    }
    adder.add(&table.slots.at[slot].payload, bit_cast<u32>(addend));
  });
  adder.finish();
  call.sync();
  grid_stride(batch.size, [&](i64 i) {
    if (i64 slot = scratch.where[i]; slot != NONE)
      words[slot] = with_state(words[slot], CompactSlot::TAKEN, narrow<V>(bit_cast<f32>(u32(words[slot]))));
  });
}

}  // namespace ks::hashing
