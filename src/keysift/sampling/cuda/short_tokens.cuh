// Loads a short row into shared memory, and applies its edits there.
#pragma once
#include "cuda/include/half.cuh"
#include "cuda/include/sync.cuh"
#include "sampling/cuda/edits.cuh"
#include "sampling/cuda/row.cuh"
#include "sampling/cuda/short_row.cuh"
#include "sampling/tuning.py.cuh"

namespace ks::sampling {

// A row's lanes load it in vectors and then read it blocked; `items` is odd, so those reads have no bank conflicts. No
// other thread touches their part of shared memory, where a block has room for one such row in each `layer`.
struct ShortTokens {
  Lanes lanes;
  int vocab, first, count;  // This thread reads `count` tokens from the index `first` on.
  i64 number;
  f32* at;

  __device__ explicit ShortTokens(const SampleArguments& call, int layer = 0)
      : lanes{int(call.lanes)}, vocab(call.vocab), first(lanes.rank * int(call.items)),
        count(min(int(call.items), vocab - first)),
        number(((i64(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x) >> (31 - __clz(lanes.size))),
        at(dynamic_shared<f32>() + (layer * blockDim.x + threadIdx.x - lanes.rank) * int(call.items)) {}

  template <class Scale> __device__ ShortRow<Scale> row(const Scale& scale) const {
    return {lanes, scale, at + first, first, count};
  }

  // These two store a NaN as -inf, and return the row's largest value after a barrier.
  template <class T> __device__ __forceinline__ f32 load(const T* source) const { return largest(copy(source)); }

  template <class T, class Stage>
  __device__ __forceinline__ f32 load(const SampleArguments& call, const Request& request) const {
    const T* source = call.row<T>(request.row);
    f32 top = copy(source);
    if constexpr (Stage::EDITS) lanes.sync();
    if constexpr (Stage::HAS_LISTS) add_biases(call.stage, request.slot, source);
    if constexpr (Stage::EDITS) top = edit<Stage>(call, request);
    return largest(top);
  }

 private:
  __device__ __forceinline__ f32 largest(f32 own) const {
    lanes.sync();
    return number_of(lanes.reduce(ordered_number(own), Max()));
  }

  template <class T> __device__ __forceinline__ f32 copy(const T* source) const {
    const Row<T> row(source, vocab);
    f32 top = -infinity();
    auto keep = [&](int token, f32 value) { top = fmaxf(top, at[token] = fmaxf(value, -infinity())); };
#pragma unroll 1
    for (int start = lanes.rank; start - lanes.rank < row.vectors; start += SHORT_LOADS * lanes.size) {
      uint4 loaded[SHORT_LOADS];
#pragma unroll
      for (int i = 0; i < SHORT_LOADS; ++i) loaded[i] = row.vector(start + i * lanes.size);
      __syncwarp(lanes.mask);  // This keeps the loads together, ahead of their uses.
#pragma unroll
      for (int i = 0; i < SHORT_LOADS; ++i) {
        const int vector = start + i * lanes.size;
        if (vector >= row.vectors) break;
        int token = row.first_index(vector);
#pragma unroll
        for (f32 value : row.decode(loaded[i], vector).values().at) keep(token++, value);
      }
    }
    const int in_vectors = row.vectors * Row<T>::WIDTH;
#pragma unroll 1
    for (int loose = lanes.rank; loose < vocab - in_vectors; loose += lanes.size) {
      const int token = loose < row.head ? loose : loose + in_vectors;
      keep(token, row.token(token));
    }
    return top;
  }

  // The first warp takes the list from its end, so that a token's earliest entry is the one that stays.
  template <class T>
  __device__ __forceinline__ void add_biases(const StageArguments& stage, i64 slot, const T* source) const {
    const int length = bias_length(stage, slot), width = min(lanes.size, WARP);
#pragma unroll 1
    for (int entry = length - width + lanes.rank; lanes.rank < width && entry + width > lanes.rank; entry -= width) {
      i64 token = entry < 0 ? -1 : stage.bias_ids.integer(slot, entry);
      f32 bias = entry < 0 ? 0.0f : stage.bias_values.row<f32>(slot)[entry];
      bool is_earliest = width == 1 || !(__match_any_sync(lanes.mask, token) & lanes_below());
      if (u64(token) < vocab && is_earliest) {
        f32 x = to_f32(source[token]);
        at[token] = bias == bias ? x + bias : x;
      }
      __syncwarp(lanes.mask);
    }
    lanes.sync();
  }

  template <class Stage>
  __device__ __forceinline__ f32 edit(const SampleArguments& call, const Request& request) const {
    u64 parameters[PARAMETERS] = {};
    constexpr int OF_PENALTIES = Stage::CHANGES_VALUES ? 1 << REPETITION | 1 << FREQUENCY | 1 << PRESENCE : 0;
    read_parameters<OF_PENALTIES>(call, request, parameters);
    Edits<Stage> edits;
    edits.locate(call.stage, request);
    edits.set_penalties(parameters);
    f32 top = -infinity();
#pragma unroll 2
    for (int token = lanes.rank; token < vocab; token += lanes.size) {
      f32 x = Stage::HAS_MASK && !edits.allowed.has(token) ? -infinity() : at[token];
      i64 times = edits.count(token) + (Stage::HAS_LISTS ? edits.times_drafted(call.stage.drafts, token) : 0);
      top = fmaxf(top, at[token] = fmaxf(edits.apply(x, no_bias(), times, edits.prompt.has(token)), -infinity()));
    }
    return top;
  }
};

}  // namespace ks::sampling
