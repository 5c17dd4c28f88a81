// A push into the LSM tree is one cooperative kernel, since only the device knows which levels are full.
#pragma once
#include "queueing/cuda/drop.cuh"
#include "queueing/cuda/flush.cuh"
#include "queueing/cuda/ingest.cuh"

namespace ks::queueing {

template <class SortKey, int FIELDS> struct PushArguments {
  KS_FIELDS(queueing, PushArguments)
};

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
    MergeShared<SortKey, PUSH_THREADS> merge;
    SortShared<SortKey> sort;
    IngestShared ingest;
    Windows tails;
  } shared;
  copy_contents(contents, queue.header->contents);
  __syncthreads();

  for (i64 first = 0; first < batch.n; first += batch.chunk) {
    if (first) grid_sync(&queue.header->barrier);
    const u8* keys = fields.arrays[0] + first * sizeof(T);
    const u8* mask = batch.mask ? batch.mask + first : nullptr;
    const int length = min(batch.chunk, batch.n - first);
    const int width = 2 * ceil_div(length, NARROW_SLICE) <= gridDim.x ? NARROW_SLICE : WIDE_SLICE;
    const int slices = ceil_div(length, width);
    empty_last_level(queue, contents, shared.merge, 2 * slices <= gridDim.x ? slices : 0);
    for (int slice = blockIdx.x; slice < slices; slice += gridDim.x) {
      sort_slice<T>(keys, mask, length, queue.largest, slice * width, width, *batch.tiles, shared.sort);
    }
    grid_sync(&queue.header->barrier);
    ingest(queue, contents, shared.ingest, *batch.tiles, length, fields, first);
    if (contents.size > queue.capacity) {
      drop_worst(queue, contents, shared.tails, batch.dropped, contents.size - queue.capacity, Span<SortKey>{});
    }
  }
  if (blockIdx.x == 0) copy_contents(queue.header->contents, contents);
}

}  // namespace ks::queueing
