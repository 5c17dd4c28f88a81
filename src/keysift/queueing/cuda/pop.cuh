// A pop or peek merges the heads of the LSM tree's runs by rank.
#pragma once
#include "queueing/cuda/records.cuh"
#include "queueing/cuda/search.cuh"

namespace ks::queueing {

template <class T, int FIELDS> struct PopArguments {
  KS_FIELDS(queueing, PopArguments)

  // Returns the highest sort key that the limit lets out.
  __device__ __forceinline__ SortKeyOf<T> last_sort_key() const {
    if (!limit_array && !has_limit) return ~SortKeyOf<T>(0);
    return last_sort_key_of<T>(limit_array ? *limit_array : limit, queue.largest);
  }
};

// Fills a row of the results from a record, or with zeros if there is none. The whole warp calls.
template <class T, int FIELDS>
__device__ __forceinline__ void write_row(const PopArguments<T, FIELDS>& request, bool writes, i64 row, Bits<T> key,
                                          const u8* record) {
  const auto& fields = request.fields;
  if (writes) {
    request.valid[row] = record != nullptr;
    reinterpret_cast<Bits<T>*>(fields.arrays[0])[row] = key;
  }
#pragma unroll 1
  for (int i = 1; i < FIELDS; ++i) {
    const Field field = fields[i];
    move_field(field, writes ? field.array + row * field.bytes : nullptr, record ? record + field.offset : nullptr);
  }
}

// Pads the results from row `count` on. The whole grid calls.
template <class T, int FIELDS>
__device__ __forceinline__ void pad_rows(const PopArguments<T, FIELDS>& request, u32 count) {
  for (i64 first = count + thread_in_grid() - lane_index(); first < request.n; first += threads_in_grid()) {
    const i64 row = first + lane_index();
    write_row(request, row < request.n, row, Bits<T>(request.padding), nullptr);
  }
}

// A level has a thread for each of its first n entries, or as many as it has room for. The thread finds its entry's
// index among all such entries; these indices are distinct and gapless, so each row of the results, and each new
// place on the free stack, has one writer. The runs themselves are only read.
//
// Each block, once it has read the header, adds to every level's tally: one in the upper half, and in the lower half
// how many entries it took from that level. The last to do so therefore knows the sum, and may change the header.
template <class T, int FIELDS>
__global__ void __launch_bounds__(POP_THREADS, 1024 / POP_THREADS)
    pop(const __grid_constant__ PopArguments<T, FIELDS> request) {
  const auto& queue = request.queue;
  using SortKey = SortKeyOf<T>;
  __shared__ Contents contents;
  __shared__ Windows heads;
  const u32 n = min(request.n, queue.capacity);
  int level = 0;
  u32 block = blockIdx.x;
  for (; level < queue.levels; ++level) {
    const u32 blocks = ceil_div<u32>(min(n, queue.room(level)), POP_THREADS);
    if (block < blocks) break;
    block -= blocks;
  }

  const SortKey limit = request.last_sort_key();
  heads.set(queue, queue.header->contents, n, true);
  copy_contents(contents, queue.header->contents);
  __syncthreads();

  const auto [sort_key, slot, row] = heads.entry(queue, level, block * POP_THREADS + warp_index() * WARP, n);
  const bool leaves = row < n && sort_key <= limit;
  const u8* record = leaves ? queue.record(slot) : nullptr;
  const Bits<T> key = leaves ? *reinterpret_cast<const Bits<T>*>(record + request.fields.offsets[0]) : request.padding;
  const u32 leaving = __syncthreads_count(leaves), share = threadIdx.x == level ? leaving : 0;
  const bool tallies = request.remove && threadIdx.x < queue.levels;
  const u64 tally = tallies ? atomicAdd(&queue.header->tallies[threadIdx.x], 1ull << 32 | share) : 0;
  if (request.remove && leaves) queue.free[contents.free_slots() + row] = slot;
  write_row(request, row < n, row, key, record);
  if (tallies && tally >> 32 == gridDim.x - 1) {
    const u32 taken = u32(tally) + share;
    queue.header->tallies[threadIdx.x] = 0;
    queue.header->contents.runs[threadIdx.x].begin = contents.runs[threadIdx.x].begin + taken;
    atomicAdd(&queue.header->contents.size, -taken);
  }
  pad_rows(request, heads.total());
}

}  // namespace ks::queueing
