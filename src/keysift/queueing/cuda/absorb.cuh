// The last step of a long push merges the sorted batch, as one run, into the last level that is large enough.
#pragma once
#include "queueing/cuda/drop.cuh"
#include "queueing/cuda/flush.cuh"
#include "queueing/cuda/screen.cuh"

namespace ks::queueing {

// Stores the records of a run that holds rows, and replaces those by their slots.
template <class SortKey, int FIELDS>
__device__ __forceinline__ void store_run(const Queue<SortKey>& queue, const Contents& contents,
                                          const Fields<FIELDS>& fields, Span<SortKey> run, Arrivals& arrivals) {
  const Stretch stretch(run.length);
  for (u32 first = stretch.begin; first < stretch.end; first += Arrivals::SIZE) {
    const int count = min(stretch.end - first, u32(Arrivals::SIZE));
    for (int i = threadIdx.x; i < count; i += LONG_THREADS) {
      arrivals.rows[i] = run.slots[first + i];
      run.slots[first + i] = arrivals.slots[i] = queue.free_slot(contents, first + i);
    }
    arrivals.store(queue, fields, count);
  }
}

// Leads a run from the last level to the first that has room for it. The run is newer than all that is held, so the
// levels that it passes must be empty.
template <class SortKey> struct Descent {
  Span<SortKey> run;
  int level;  // It is negative once the run has its place.
  bool is_in_spare;

  // Returns the next merge, and changes the contents as if it were done.
  template <int FIELDS>
  __device__ __forceinline__ Merge<SortKey> next(const LongPushArguments<SortKey, FIELDS>& batch, Contents& contents) {
    const auto& queue = batch.queue;
    const auto take_run = [&](int from) {
      const Span<SortKey> taken = queue.span(from, contents);
      contents.runs[from].begin = contents.runs[from].end;
      return taken;
    };
    const auto merge_into = [&](int target, Span<SortKey> newer) {
      const Span<SortKey> older = queue.span(target, contents);
      contents.runs[target] = contents.runs[target].with(newer.length);
      return Merge<SortKey>{older, newer, queue.span(target, contents)};
    };
    while (contents.runs[level].length() == 0 && run.length > queue.room(level)) --level;
    const u32 joined = contents.runs[level].length() + run.length;
    if (joined <= queue.room(level)) {
      const Merge<SortKey> last = merge_into(level, run);
      level = -1;
      return last;
    }
    // A short run is taken along. Otherwise a level that holds only one batch would be flushed by every push.
    if (!is_in_spare && joined <= batch.spare_length) {
      const Merge<SortKey> merge{take_run(level), run, {batch.spare_keys, batch.spare_slots, joined}};
      *this = {merge.target, level - 1, true};
      return merge;
    }
    const int target = first_to_fill(queue, contents, level);
    return merge_into(target, take_run(target + 1));
  }
};

// Each block keeps its own copy of the contents, and all make the same changes to it. None reads the header.
template <class SortKey, int FIELDS>
__global__ void __launch_bounds__(LONG_THREADS, LONG_BLOCKS_PER_SM)
    absorb(const __grid_constant__ LongPushArguments<SortKey, FIELDS> batch) {
  const auto& queue = batch.queue;
  u32* const barrier = &queue.header->barrier;
  __shared__ Contents contents;
  __shared__ Descent<SortKey> descent;
  __shared__ Merge<SortKey> merge;
  __shared__ union {
    MergeShared<SortKey, LONG_THREADS> merge;
    Arrivals arrivals;
    Windows tails;
  } shared;
  const u32 listed = batch.sort.state->length;
  copy_contents(contents, batch.scratch->contents);
  __syncthreads();

  Span<SortKey> run{batch.sort.keys[0], batch.sort.payloads[0], min(listed, u32(queue.capacity))};
  if (const u32 room = queue.capacity - contents.size; listed > room) {
    if (run.length > room) drop_worst(queue, contents, shared.tails, batch.scratch->dropped, run.length - room, run);
    run.length = queue.capacity - contents.size;
    store_run(queue, contents, batch.fields, run, shared.arrivals);
    grid_sync(barrier);
  }
  __syncthreads();
  if (threadIdx.x == 0) contents.add(run.length), descent = {run, int(queue.levels) - 1, false};
  for (bool done = run.length == 0; !done;) {
    if (threadIdx.x == 0) merge = descent.next(batch, contents);
    __syncthreads();
    done = descent.level < 0;
    merge.run(shared.merge, 0);
    if (!done) grid_sync(barrier);
  }
  __syncthreads();
  if (blockIdx.x == 0) copy_contents(queue.header->contents, contents);
}

}  // namespace ks::queueing
