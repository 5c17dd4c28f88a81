// Rejection sampling for rows with no top-k, or a large one. Nothing is sorted: a token is drawn from a pool of the
// best, in order of index, and is accepted if the better tokens leave the nucleus unfilled.
#pragma once
#include "sampling/cuda/chunk_maxima.cuh"

namespace ks::sampling {

// Returns the mass of a prefix, and is quick where that is short.
template <class Row, class Scale>
__device__ __forceinline__ u64 mass_of(
    Cluster& cluster, const ChunkMaxima<Row>& maxima, const Scale& scale, SortKey threshold) {
  Prefix prefix(threshold);
  u64 mass = 0;
  maxima.visit(prefix.value, [&](auto values, int first) {
    WeightSum sum;
#pragma unroll
    for (f32 value : values.at) sum.add(scale.share(prefix.mask(value, first++)));
    mass += sum.total();
  });
  return cluster.sum(mass);
}

constexpr int MAX_STRETCHES = DsmemExchange::WORDS;
static_assert(MAX_STRETCHES <= THREADS);

// Returns the vectors in a stretch of a row, which a warp reads in rounds of so many loads.
__device__ __forceinline__ int stretch_for(int vectors, int loads) {
  return (u32(max(vectors - 1, 0)) / (MAX_STRETCHES * loads * WARP) + 1) * loads * WARP;
}

// A pool is a prefix to draw from. The cluster's warps take turns to weigh stretches of the row, and in every block,
// thread i then holds the mass of stretch i.
template <class Row, class Scale> struct Pool {
  static constexpr int LOADS = Row::LOADS < 4 ? Row::LOADS : 4;

  const Row& row;
  Scale scale;
  SortKey threshold;
  int stretch, stretches;  // They count the vectors in a stretch, and the stretches.
  LazyBlockScan<THREADS> masses;

  __device__ __forceinline__ Pool(
      Cluster& cluster, const Row& row, const Scale& scale, SortKey threshold, BlockScratch& scratch)
      : Pool(cluster, row, scale, threshold, scratch, stretch_for(row.vectors, LOADS), nullptr) {}

  // Unless `known` is null, it holds the masses of the stretches, and the row is not read.
  __device__ __forceinline__ Pool(
      Cluster& cluster, const Row& row, const Scale& scale, SortKey threshold, BlockScratch& scratch, int stretch,
      const u64* known)
      : row(row), scale(scale), threshold(threshold), stretch(stretch),
        stretches(max(1, ceil_div(row.vectors, stretch))),
        masses(own_mass(known ? known : weigh(cluster)), scratch.scan) {}

  __device__ u64 total() const { return masses.total; }

  // Returns the token that covers a point of the cumulative mass. Each block finds it for itself. It returns zero if
  // another token comes within `margin` of the point, which must lie that far from the end.
  __device__ __forceinline__ SortKey token_at(u64 point, BlockScratch& scratch, u64 margin = 0) const {
    if (u64 offset = masses.offset_of(point); offset < masses.own) {
      scratch.words[0] = threadIdx.x ? row.first_index(threadIdx.x * stretch) : 0;
      scratch.words[1] = offset;
    }
    __syncthreads();
    point = scratch.words[1];
    Prefix prefix(threshold);
#pragma unroll 1
    for (int index = int(scratch.words[0]) + 2 * threadIdx.x;; index += 2 * THREADS) {
      int last = row.length - 1;  // Past the end it is weighed again, but the point lies before that.
      f32 values[2] = {row.token(min(index, last)), row.token(min(index + 1, last))};
      u64 first = weight_of(scale, prefix.mask(values[0], index));
      LazyBlockScan<THREADS> scan(first + weight_of(scale, prefix.mask(values[1], index + 1)), scratch.scan);
      if (u64 offset = scan.offset_of(point); offset < scan.own) {
        SortKey token = offset < first ? key_of(values[0], index) : key_of(values[1], index + 1);
        u64 start = offset < first ? 0 : first, end = offset < first ? first : scan.own;
        scratch.words[3] = margin && (offset < start + margin || offset + margin >= end) ? 0 : token;
      }
      __syncthreads();
      if (point < scan.total) return scratch.words[3];
      point -= scan.total;
    }
  }

 private:
  __device__ u64 own_mass(const u64* words) const { return threadIdx.x < stretches ? words[threadIdx.x] : 0; }

  // It runs backwards, so that it starts with what the first read left in the cache.
  __device__ __forceinline__ const u64* weigh(Cluster& cluster) const {
    int sends = cluster.per_block(ceil_div(stretches, WARPS)) * cluster.warps();
#pragma unroll 1
    for (int number = sends - cluster.warps() + cluster.warp_rank(); number >= 0; number -= cluster.warps()) {
      u64 mass = weigh_vectors(number * stretch, min((number + 1) * stretch, row.vectors));
      if (number == 0 || number == stretches - 1) {
        int loose = row.loose_index(number == 0, number == stretches - 1);
        if (loose < row.length) mass += weight_of(scale, Prefix(threshold).mask(row.token(loose), loose));
      }
      cluster.send(number, warp_sum_u64(mass));
    }
    const u64* words = cluster.receive(sends);
    // The next scan overwrites the last. The exchange has ordered them, but racecheck does not follow its mbarrier.
    if (cluster.size > 1) __syncthreads();
    return words;
  }

  __device__ __forceinline__ u64 weigh_vectors(int begin, int end) const {
    bool is_whole = threshold == threshold_at(Scale::LOWEST);
    Prefix prefix(threshold);
    u64 mass = 0;
#pragma unroll 1
    for (int start = begin + lane_index(); start < end; start += LOADS * WARP) {
      typename Row::Vector bits[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) bits[i] = row.vector(start + i * WARP);
      WeightSum sum;
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        if (start + i * WARP >= end) break;
        auto tokens = row.decode(bits[i], start + i * WARP);
        auto values = tokens.values();
        if (!is_whole) {
          if (!(tokens.largest() >= prefix.value)) continue;
          int index = row.first_index(start + i * WARP);
#pragma unroll
          for (f32& value : values.at) value = prefix.mask(value, index++);
        }
#pragma unroll
        for (f32 value : values.at) sum.add(scale.share(value));
      }
      mass += sum.total();
    }
    return mass;
  }
};

// Draws from what top-p leaves of the prefix `top_k`, within the prefix `least`. Every pool holds all kept tokens,
// so an accepted one is drawn in proportion to its weight; pools shrink, and the best token is always accepted.
// Top-p's mass is `needed`; if that comes as zero, it is set to the share `top_p` of the prefix `top_k`.
template <class Row, class Scale, class Random>
__device__ __forceinline__ SortKey draw_by_rejection(
    Cluster& cluster, const ChunkMaxima<Row>& maxima, const Scale& scale, SortKey top_k, f32 top_p, SortKey least,
    u64& needed, Random random, BlockScratch& scratch) {
  SortKey threshold = top_p < 1.0f && !needed ? top_k : max(top_k, least);
  for (u32 attempt = 0;;) {
    Pool<Row, Scale> pool(cluster, maxima.row, scale, threshold, scratch);
    if (top_p < 1.0f && !needed) needed = mass_needed(top_p, pool.total());
    threshold = max(threshold, least);
    if (threshold != pool.threshold) continue;
    do {
      SortKey token = pool.token_at(__umul64hi(random(attempt), pool.total()), scratch);
      if (token < threshold) continue;
      // A token that outweighs all that top-p drops needs no second look.
      if (!needed || pool.total() - weight_of(scale, value_of(token)) < needed) return token;
      if (mass_of(cluster, maxima, scale, token + 1) < needed) return token;
      threshold = token + 1;
    } while (++attempt % ATTEMPTS_PER_POOL);
  }
}

}  // namespace ks::sampling
