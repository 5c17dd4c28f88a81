// A push into the LSM tree is one cooperative kernel, since only the device knows which levels are full.
#pragma once
#include "queueing/cuda/ingest.cuh"

namespace ks::queueing {

template <class SortKey, int FIELDS> struct PushArguments {
  KS_FIELDS(queueing, PushArguments)
};

// Drops the worst entries that exceed the capacity. Their distances from the end of the merged tails are distinct and
// gapless, and give each its own place on the free stack. `dropped` is zero after the first barrier.
template <class SortKey>
__device__ __forceinline__ void drop_worst(const Queue<SortKey>& queue, Contents& contents, Windows& tails,
                                           u32* dropped) {
  const u32 excess = contents.size - queue.capacity, groups = ceil_div<u32>(excess, WARP);
  if (thread_in_grid() < MAX_LEVELS) dropped[threadIdx.x] = 0;
  tails.set(queue, contents, excess, false);
  grid_sync(&queue.header->barrier);

  const u32 end = tails.total();
  for (u32 task = warp_index() * gridDim.x + blockIdx.x; task < queue.levels * groups; task += gridDim.x * PUSH_WARPS) {
    const int level = task / groups;
    const auto entry = tails.entry(queue, level, task % groups * WARP, end);
    const u32 from_end = end - 1 - entry.merged_index;
    const bool drops = entry.merged_index < end && from_end < excess;
    if (drops) queue.free[contents.free_slots() + from_end] = entry.slot;
    const u32 count = __popc(__ballot_sync(ALL_LANES, drops));
    if (count && lane_index() == 0) atomicAdd(&dropped[level], count);
  }
  grid_sync(&queue.header->barrier);

  if (threadIdx.x < MAX_LEVELS) contents.runs[threadIdx.x].end -= dropped[threadIdx.x];
  if (threadIdx.x == 0) contents.size = queue.capacity, contents.overflowed = 1;
  __syncthreads();
}

// For each chunk, some blocks sort its tiles while the others empty the last level; after a barrier all ingest it.
// Each block keeps its own copy of the contents, and all make the same changes to it. They read the header before
// the first grid barrier, and one writes it after the last.
template <class T, int FIELDS>
__global__ void __launch_bounds__(PUSH_THREADS)
    push(const __grid_constant__ PushArguments<SortKeyOf<T>, FIELDS> batch) {
  const auto& queue = batch.queue;
  const auto& fields = batch.fields;
  using SortKey = SortKeyOf<T>;
  __shared__ Contents contents;
  __shared__ union {
    FlushShared<SortKey> flush;
    SortShared<SortKey> sort;
    IngestShared ingest;
    Windows tails;
  } shared;
  copy_contents(contents, queue.header->contents);
  __syncthreads();

  for (i64 first = 0; first < batch.n; first += batch.chunk) {
    if (first) grid_sync(&queue.header->barrier);
    const Bits<T>* keys = reinterpret_cast<const Bits<T>*>(fields.arrays[0]) + first;
    const u8* mask = batch.mask ? batch.mask + first : nullptr;
    const int length = min(batch.chunk, batch.n - first);
    const int width = 2 * ceil_div(length, NARROW_SLICE) <= gridDim.x ? NARROW_SLICE : WIDE_SLICE;
    const int slices = ceil_div(length, width);
    empty_last_level(queue, contents, shared.flush, 2 * slices <= gridDim.x ? slices : 0);
    for (int slice = blockIdx.x; slice < slices; slice += gridDim.x) {
      sort_slice<T>(keys, mask, length, queue.largest, slice * width, width, *batch.tiles, shared.sort);
    }
    grid_sync(&queue.header->barrier);
    ingest(queue, contents, shared.ingest, *batch.tiles, length, fields, first);
    if (contents.size > queue.capacity) drop_worst(queue, contents, shared.tails, batch.dropped);
  }
  if (blockIdx.x == 0) copy_contents(queue.header->contents, contents);
}

}  // namespace ks::queueing
