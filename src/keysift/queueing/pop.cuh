// Pop and peek.
#pragma once
#include "queueing/records.cuh"
#include "queueing/state.cuh"
#include "runtime/sync.cuh"

constexpr int POP_THREADS = 256;

struct Request {
  u8* valid;
  i64 n, remove;
  u64 padding;
  const void* limit_array;
  i64 has_limit;
  u64 limit;
};

// Fills a row of the results from a record, or with padding if there is none. The whole warp calls.
template <class T, int FIELDS>
__device__ __forceinline__ void write_row(const Request& request, const Fields<FIELDS>& fields, bool writes, i64 row,
                                          const u8* record) {
  if (writes) {
    request.valid[row] = record != nullptr;
    reinterpret_cast<Bits<T>*>(fields[0].array)[row] =
        record ? *reinterpret_cast<const Bits<T>*>(record + fields[0].offset) : Bits<T>(request.padding);
  }
#pragma unroll 1
  for (int i = 1; i < FIELDS; ++i) {
    const Field field = fields[i];
    move_field(field, writes ? field.array + row * field.bytes : nullptr, record ? record + field.offset : nullptr);
  }
}

// One thread of each block reports how many entries of its level left. Each block has read the header by then, so
// the last one to report may change it.
__device__ __forceinline__ void report(Header* header, const Contents& before, int level, u32 count) {
  if (count) atomicAdd(&header->popped[level], count);
  __threadfence();
  if (atomicAdd(&header->finished_blocks, 1) != gridDim.x - 1) return;
  __threadfence();
  u32 popped[MAX_LEVELS], total = 0;
#pragma unroll
  for (int i = 0; i < MAX_LEVELS; ++i) popped[i] = *static_cast<volatile u32*>(&header->popped[i]);
#pragma unroll
  for (int i = 0; i < MAX_LEVELS; ++i) {
    header->popped[i] = 0;
    header->contents.runs[i].begin = before.runs[i].begin + popped[i];
    total += popped[i];
  }
  header->contents.size = before.size - total;
  header->finished_blocks = 0;
}

// A level has a thread for each of its first n entries, or as many as it has room for. The thread finds its entry's
// index among all such entries; these indices are distinct and gapless, so each row of the results, and each new
// place on the free stack, has one writer. The runs themselves are only read.
template <class T, int FIELDS>
__global__ void __launch_bounds__(POP_THREADS)
    pop(const __grid_constant__ Queue<RankOf<T>> queue, const __grid_constant__ Request request,
        const __grid_constant__ Fields<FIELDS> fields) {
  using Rank = RankOf<T>;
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
  const u32 index = block * POP_THREADS + threadIdx.x;

  await_previous_kernel();
  release_next_kernel();
  const Bits<T> limit_key = request.limit_array ? *static_cast<const Bits<T>*>(request.limit_array) : request.limit;
  const Rank limit = request.limit_array || request.has_limit ? rank_of<T>(limit_key, queue.largest) : ~Rank(0);
  heads.set(queue, queue.header->contents, n, true);
  copy_contents(contents, queue.header->contents);
  __syncthreads();

  u32 row = n, slot = 0;
  bool leaves = false;
  if (index < heads.length[level]) {
    const Rank rank = queue.ranks[heads.position[level] + index];
    slot = queue.slots[heads.position[level] + index];
    row = heads.merged_index(queue, level, index, rank);
    leaves = row < n && rank <= limit;
  }
  const u32 leaving = __syncthreads_count(leaves);
  write_row<T>(request, fields, row < n, row, leaves ? queue.record(slot) : nullptr);
  if (request.remove) {
    if (leaves) queue.free[contents.free_slots() + row] = slot;
    if (threadIdx.x == 0) report(queue.header, contents, level, leaving);
  }
  for (i64 first = heads.total() + thread_in_grid() - lane_index(); first < request.n; first += threads_in_grid()) {
    write_row<T>(request, fields, first + lane_index() < request.n, first + lane_index(), nullptr);
  }
}
