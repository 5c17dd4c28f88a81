// A short row in shared memory, which one thread, a part of a warp or a block shares in a blocked arrangement.
#pragma once
#include "cuda/include/collective.cuh"
#include "sampling/cuda/weights.cuh"

namespace ks::sampling {

// The threads of one row, a power of two in number. More than a warp are the whole block. All make each call together.
struct Lanes {
  int size, rank = threadIdx.x & (size - 1);
  u32 mask = size >= WARP ? ALL_LANES : ((1u << size) - 1) << (lane_index() - rank);

  __device__ void sync() const {
    if (size > WARP) __syncthreads();
    else __syncwarp(mask);
  }

  // The identity of `op` must be zero.
  template <class T, class Op> __device__ __forceinline__ T reduce(T value, Op op) const {
    if (size > WARP) {
      value = block_reduce(value, T(0), op, reinterpret_cast<T*>(scratch()));
      __syncthreads();
      return value;
    }
#pragma unroll 1
    for (int step = size / 2; step; step /= 2) value = op(value, T(__shfl_xor_sync(mask, value, step)));
    return value;
  }

  __device__ __forceinline__ Scanned<u64> scan(u64 own) const {
    if (size == 1) return {0, own};
    if (size > WARP) {
      Scanned<u64> scanned = block_scan(own, scratch());
      __syncthreads();
      return scanned;
    }
    u64 through = own;
#pragma unroll 1
    for (int step = 1; step < size; step *= 2) {
      u64 below = __shfl_up_sync(mask, through, step);
      if (rank >= step) through += below;
    }
    return {through - own, __shfl_sync(mask, through, size - 1, size)};
  }

 private:
  __device__ static u64* scratch() {
    __shared__ u64 words[WARP];
    return words;
  }
};

// A thread has `count` tokens from the index `first` on. None is NaN.
template <class Scale> struct ShortRow {
  Lanes lanes;
  Scale scale;
  const f32* own;
  int first, count;

  // Holds this thread's part of the mass of a prefix, and where that lies in order of index.
  struct Pool {
    SortKey threshold;
    u64 own, before, total;
  };

  __device__ __forceinline__ Pool pool(SortKey threshold) const {
    WeightSum sum;
    if (threshold == threshold_at(Scale::LOWEST)) {
#pragma unroll 4
      for (int i = 0; i < count; ++i) sum.add(scale.share(own[i]));
    } else {
      Prefix prefix(threshold);
#pragma unroll 1
      for (int i = 0; i < count; ++i) sum.add(scale.share(prefix.mask(own[i], first + i)));
    }
    auto [before, total] = lanes.scan(sum.total());
    return {threshold, sum.total(), before, total};
  }

  // Returns the token that covers a point of the cumulative mass in the one thread that has it, and zero in the others.
  __device__ __forceinline__ SortKey token_at(const Pool& pool, u64 point) const {
    point -= pool.before;
    if (point >= pool.own) return 0;
    Prefix prefix(pool.threshold);
    WeightSum sum;
#pragma unroll 1
    for (int i = 0;; ++i) {
      sum.add(scale.share(prefix.mask(own[i], first + i)));
      if (sum.total() > point) return key_of(own[i], first + i);
    }
  }

  // Does the same, but first deals the tokens of the thread that covers the point out to all lanes.
  __device__ __forceinline__ SortKey token_by_all_lanes(const Pool& whole, u64 point) const {
    constexpr int COUNT_BITS = 6, POINT_BITS = WEIGHT_BITS + COUNT_BITS;
    point -= whole.before;
    u64 word = lanes.reduce(point < whole.own ? u64(first << COUNT_BITS | count) << POINT_BITS | point : 0, Max());
    int length = int(word >> POINT_BITS) % (1 << COUNT_BITS);
    int each = (length + lanes.size - 1) >> (31 - __clz(lanes.size));
    int start = int(word >> (POINT_BITS + COUNT_BITS)) + lanes.rank * each;
    ShortRow part = {lanes, scale, own + (start - first), start, min(each, length - lanes.rank * each)};
    return part.token_at(part.pool(whole.threshold), word % (1ull << POINT_BITS));
  }

  // Returns the greatest sort key that is less than `bound`, or zero.
  __device__ __forceinline__ SortKey best_below(SortKey bound) const {
    SortKey best = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (SortKey key = key_of(own[i], first + i); key < bound) best = max(best, key);
    }
    return lanes.reduce(best, Max());
  }

  // Weighted quickselect. Returns the threshold of the shortest prefix whose mass, or else number of tokens, reaches
  // `needed`, or `low` if that keeps fewer. A thread has a bit for each of its tokens that is still in question.
  __device__ __forceinline__ SortKey select(bool by_mass, u64 needed, SortKey low) const {
    constexpr int KEY_BITS = 32 + INDEX_BITS;
    Prefix prefix(low);
    u32 live = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) live |= u32(prefix.holds(own[i], first + i)) << i;
#pragma unroll 1
    for (u32 noise = first + 1;;) {
      noise = noise * 0x9e3779b9u + (noise >> 15);
      int offered = __ffs(live) - 1;
      u64 bid = live ? u64(noise >> (KEY_BITS - 32)) << KEY_BITS | key_of(own[offered], first + offered) : 0;
      SortKey pivot = lanes.reduce(bid, Max()) & ((1ull << KEY_BITS) - 1);
      if (!pivot) return low;
      prefix = Prefix(pivot);
      u32 reach = 0;
      WeightSum sum;
#pragma unroll 1
      for (u32 rest = live; rest; rest &= rest - 1) {
        int i = __ffs(rest) - 1;
        if (!prefix.holds(own[i], first + i)) continue;
        reach |= 1u << i;
        if (by_mass) sum.add(scale.share(finite(own[i])));
      }
      u64 reached = lanes.reduce(by_mass ? sum.total() : u64(__popc(reach)), Plus());
      if (reached < needed) {
        needed -= reached;
        live &= ~reach;
      } else {
        low = pivot;
        live = reach & ~(live && index_of(pivot) == first + offered ? 1u << offered : 0);
      }
    }
  }
};

}  // namespace ks::sampling
