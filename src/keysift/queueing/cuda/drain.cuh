// A large pop or peek merges the heads of the runs by Merge Path, from the last level to the first.
#pragma once
#include "queueing/cuda/entries.cuh"
#include "queueing/cuda/flush.cuh"
#include "queueing/cuda/pop.cuh"

namespace ks::queueing {

template <class T, int FIELDS> struct DrainArguments {
  KS_FIELDS(queueing, DrainArguments)
};

// Each merge goes to its own part of the scratch, before a grid barrier. While the blocks then copy the results, one
// warp traces their end back through the merges, to learn how many entries each level gave. All blocks have read the
// header before that warp changes it.
template <class T, int FIELDS>
__global__ void __launch_bounds__(LONG_THREADS, LONG_BLOCKS_PER_SM)
    drain(const __grid_constant__ DrainArguments<T, FIELDS> drain) {
  using SortKey = SortKeyOf<T>;
  const auto& request = drain.request;
  const auto& queue = request.queue;
  __shared__ Contents contents;
  __shared__ Span<SortKey> heads[MAX_LEVELS], merged[MAX_LEVELS];  // A level's merge has the later heads too.
  __shared__ Merge<SortKey> merge;
  __shared__ MergeShared<SortKey, LONG_THREADS> shared;
  const u32 n = min(request.n, queue.capacity);
  copy_contents(contents, queue.header->contents);
  __syncthreads();
  if (warp_index() < queue.levels) {
    Span<SortKey> head = queue.span(warp_index(), contents);
    head.length = min(head.length, n);
    if (const SortKey limit = request.last_sort_key(); limit != ~SortKey(0)) {
      head.length = group_search<WARP>(0, head.length, [&](i64 i) { return head.sort_keys[i] > limit; });
    }
    if (lane_index() == 0) heads[warp_index()] = head;
  }

  if (threadIdx.x == 0) merged[queue.levels] = {}, merge.target = {drain.spare_keys, drain.spare_slots, 0};
  for (int level = queue.levels - 1; level >= 0; --level) {
    __syncthreads();
    const Span<SortKey> &older = heads[level], &newer = merged[level + 1];
    const bool merges = older.length && newer.length;
    if (threadIdx.x == 0) {
      const auto [sort_keys, slots, used] = merge.target;
      const u32 length = min(u64(older.length) + newer.length, u64(n));
      if (merges) merge = {older, newer, {sort_keys + used, slots + used, length}};
      merged[level] = merges ? merge.target : older.length ? older : newer;
    }
    __syncthreads();
    if (merges) merge.run(shared, 0), grid_sync(drain.barrier);
  }
  if (request.remove && merge.target.length == 0) grid_sync(drain.barrier);

  const u32 count = merged[0].length;
  if (request.remove && thread_in_grid() < WARP) {
    u32 left = count;
    for (int level = 0; level < queue.levels; ++level) {
      const u32 taken = merge_split(heads[level], merged[level + 1], left);
      if (lane_index() == 0) queue.header->contents.runs[level].begin = contents.runs[level].begin + taken;
      left -= taken;
    }
    if (lane_index() == 0) queue.header->contents.size = contents.size - count;
  }
  const Stretch stretch(count);
  for (u32 first = stretch.begin; first < stretch.end; first += Arrivals::SIZE) {
    const int length = min(stretch.end - first, u32(Arrivals::SIZE));
    const u32* const slots = merged[0].slots + first;
#pragma unroll 4
    for (int i = threadIdx.x; i < length; i += LONG_THREADS) {
      request.valid[first + i] = true;
      if (request.remove) queue.free[contents.free_slots() + first + i] = slots[i];
    }
    const auto row_at = [=](int i) { return first + i; };
    move_entries<false>(queue, request.fields, length, row_at, [=](int i) { return slots[i]; });
  }
  pad_rows(request, count);
}

}  // namespace ks::queueing
