// A block copies many entries between their records and the rows of the caller's arrays.
//
// A record is cut into pieces, and each thread moves one piece of every few entries. So neighbouring lanes touch a
// record together and once, and a thread has many loads under way.
#pragma once
#include "queueing/cuda/records.cuh"
#include "queueing/cuda/state.cuh"

namespace ks::queueing {

// Moves a piece of the entries `first`, `first + stride` and so on. A null `array` stands for zeros.
template <class Unit, bool INWARD, class RowAt, class SlotAt>
__device__ __forceinline__ void move_piece(u8* array, u32 row_bytes, u8* records, u32 record_bytes, int first,
                                           int stride, int count, RowAt row_at, SlotAt slot_at) {
  constexpr int LOADS = sizeof(Unit) > 8 ? 4 : 8;
  const auto outside = [&](int i) { return reinterpret_cast<Unit*>(array + u64(row_at(i)) * row_bytes); };
  const auto inside = [&](int i) { return reinterpret_cast<Unit*>(records + u64(slot_at(i)) * record_bytes); };
#pragma unroll 1
  for (; first < count; first += LOADS * stride) {
    Unit held[LOADS] = {};
#pragma unroll
    for (int k = 0, i = first; k < LOADS; ++k, i += stride) {
      if (i < count && array) held[k] = *(INWARD ? outside(i) : inside(i));
    }
#pragma unroll
    for (int k = 0, i = first; k < LOADS; ++k, i += stride) {
      if (i < count) *(INWARD ? inside(i) : outside(i)) = held[k];
    }
  }
}

// Copies `count` entries, whose rows and slots two functions give. INWARD also fills a record's padding, because memory
// must first be read where only a part of a sector is written.
template <bool INWARD, class SortKey, int FIELDS, class RowAt, class SlotAt>
__device__ __forceinline__ void move_entries(const Queue<SortKey>& queue, const Fields<FIELDS>& fields, int count,
                                             RowAt row_at, SlotAt slot_at) {
  // Short records move as words, which keeps a warp's lanes on one path.
  const u32 widest = queue.record_bytes <= 64 ? 4 : 16;
  const auto log_unit = [=](Field field) { return __ffs(u32(u64(field.array)) | u32(field.bytes) | widest) - 1; };
  const auto pieces_of = [=](Field field) { return u32(field.bytes) >> log_unit(field); };
  u32 pieces = 0, used = 0;
#pragma unroll 1
  for (int i = 0; i < FIELDS; ++i) pieces += pieces_of(fields[i]), used += fields.bytes[i];
  const Field padding{nullptr, INWARD ? queue.record_bytes - used : 0, used};
  pieces += pieces_of(padding);

  const u32 stride = max(1u, blockDim.x / pieces);
#pragma unroll 1
  for (u32 task = threadIdx.x; task < pieces * stride; task += blockDim.x) {
    u32 piece = task % pieces;
    int i = 0;
#pragma unroll 1
    for (; i < FIELDS && piece >= pieces_of(fields[i]); ++i) piece -= pieces_of(fields[i]);
    const Field field = i < FIELDS ? fields[i] : padding;
    const u32 unit = 1 << log_unit(field), at = piece * unit;
    const auto move = [&](auto example) {
      move_piece<decltype(example), INWARD>(field.array ? field.array + at : nullptr, field.bytes,
                                            queue.records + field.offset + at, queue.record_bytes, task / pieces,
                                            stride, count, row_at, slot_at);
    };
    if (unit == 4) move(u32());
    else if (unit == 16) move(uint4());
    else if (unit == 8) move(u64());
    else if (unit == 2) move(u16());
    else move(u8());
  }
}

// It lists a tile of a long push, on its way into records.
struct Arrivals {
  static constexpr int ITEMS = 8, SIZE = LONG_THREADS * ITEMS;
  u32 rows[SIZE], slots[SIZE];

  // The whole block calls. It begins and ends with a barrier.
  template <class SortKey, int FIELDS>
  __device__ __forceinline__ void store(const Queue<SortKey>& queue, const Fields<FIELDS>& fields, int count) const {
    __syncthreads();
    move_entries<true>(queue, fields, count, [&](int i) { return rows[i]; }, [&](int i) { return slots[i]; });
    __syncthreads();
  }
};

// A stretch is the part of `length` items that is this block's.
struct Stretch {
  u32 begin, end;

  __device__ __forceinline__ explicit Stretch(u32 length) {
    const u32 share = ceil_div<u32>(length, gridDim.x * WARP) * WARP;
    begin = min(length, blockIdx.x * share), end = min(length, begin + share);
  }
};

}  // namespace ks::queueing
