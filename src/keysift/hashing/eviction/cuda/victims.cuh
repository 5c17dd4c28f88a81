// Exact LRU and LFU victims from a sorted queue with lazy deletion, which layout.py describes.
//
// The grid works in rounds that end with a barrier. Every thread reads the header as a round begins, and none writes
// it before the round's first barrier, so all take the same branches.
#pragma once
#include "cuda/include/atomics.cuh"
#include "cuda/include/block_sort.cuh"
#include "hashing/cuda/table.cuh"
#include "hashing/eviction/cuda/compaction.cuh"
#include "hashing/eviction/cuda/sort.cuh"

namespace ks::hashing {

struct VictimQueue { KS_FIELDS(hashing, VictimQueue) };

template <bool LFU> struct Victims {
  const VictimQueue& queue;
  i64 clock;
  u32* barrier;
  u32* digit_counts;

  __device__ i64 young_room() const { return queue.room / 2; }
  __device__ bool is_idle(Entry entry) const { return entry.last_used() <= clock - queue.min_idle; }
  __device__ bool is_current(Entry entry) const { return entry == entry_of(entry.row()); }

  __device__ Entry entry_of(u32 row) const {
    Usage usage = queue.usage[row];
    return Entry::of(LFU ? usage.clipped_uses() : 0, usage.last_used, row);
  }

  __device__ void add_young(Entry entry) const {
    if (load_cached(&queue.header->young) > young_room()) return;
    if (u64 at = atomicAdd(&queue.header->young, 1ull); at < young_room()) queue.young[at] = entry;
  }

  // Records that a row now has these uses. The limit is older than the clock, so the uses alone decide.
  __device__ void note_uses(u32 row, u64 uses) const {
    if (LFU && uses < queue.header->limit.uses()) add_young(Entry::of(uses, clock, row));
  }

  // Threads may use one row at once. Each of them gets another sum, and all sums but the last are stale.
  __device__ void use(u32 row, u64 times) const {
    queue.usage[row].last_used = clock;
    if constexpr (LFU) note_uses(row, atomicAdd(&queue.usage[row].uses, times) + times);
    else red_add(&queue.usage[row].uses, times);
  }

  __device__ void start_afresh(u32 row) const {
    queue.usage[row] = {clock, 1};
    note_uses(row, 1);
  }

  // Lowers a limit so that the queue will be nearly full. Each block works out the same quantile of the same sample.
  __device__ __forceinline__ Entry sampled_limit(Entry limit, u64 salt) const {
    static_assert(SAMPLED_ROWS == EVICT_THREADS);
    __shared__ Entry sample[SAMPLED_ROWS + 1];
    Entry mine = entry_of(__umul64hi(mix(mix(salt) + threadIdx.x), queue.rows));
    if (!(mine <= limit) || (LFU && !is_idle(mine))) mine = limit;
    sample[threadIdx.x] = mine;
    block_sort<1>(sample, SAMPLED_ROWS, [](Entry a, Entry b) { return !(b <= a); });
    return sample[int(f32(QUEUE_FILL * SAMPLED_ROWS) * queue.room / queue.rows)];
  }

  // Scans all rows. Under LFU the queue gets only idle ones, and the others within the limit are young. A sample that
  // lets in too many rows is followed by another, so results never depend on it.
  __device__ __forceinline__ void refill() const {
    const Entry highest = Entry::of(LFU ? MAX_USES : 0, clock - 1, ~0u);
    auto load = [&](u32 row) { return entry_of(row); };
    Entry limit = highest;
    grid_sync(barrier);
    for (u64 salt = mix(clock);; ++salt) {
      if (thread_in_grid() == 0) queue.header->young = 0;
      if (queue.rows > queue.room) limit = sampled_limit(limit, salt);
      grid_sync(barrier);
      Compaction lowest(barrier, queue.flags, queue.rows, load, [&](u32, Entry entry) {
        if (LFU && entry <= limit && !is_idle(entry)) return add_young(entry), false;
        return entry <= limit;
      });
      if (lowest.total > queue.room) continue;
      lowest.for_each(load, [&](u32, u32 rank, Entry entry) { queue.sides[0][rank] = entry; });
      if (thread_in_grid() == 0) {
        QueueHeader& header = *queue.header;
        header.refilled_at = clock, header.limit = limit, header.complete = limit == highest;
        header.cursor = header.work = header.side = 0, header.length = lowest.total;
      }
      grid_sync(barrier);
      if (lowest.total < 2) return;
      Entry* sorted = EntrySort(barrier, digit_counts, lowest.total).run(queue.sides[0], queue.sides[1], true);
      if (thread_in_grid() == 0) queue.header->side = sorted != queue.sides[0];
      return grid_sync(barrier);
    }
  }

  // Returns how many entries of an LRU queue's window are idle. They come first.
  __device__ __forceinline__ u32 idle_length(const Entry* window, u32 length) const {
    if (length == 0 || is_idle(window[length - 1])) return length;
    u32 low = 0;
    while (low < length) {
      if (u32 middle = (low + length) / 2; is_idle(window[middle])) low = middle + 1;
      else length = middle;
    }
    return low;
  }

  // Adds the idle young entries up to `bound` to the candidates, and blanks stale ones so that they are checked once.
  __device__ __forceinline__ void nominate_young(i64 young, Entry bound) const {
    for (i64 first = thread_in_grid(); first < young; first += SCAN_AHEAD * threads_in_grid()) {
      Entry entries[SCAN_AHEAD];
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k) entries[k] = queue.young[min(first + k * threads_in_grid(), young - 1)];
#pragma unroll
      for (int k = 0; k < SCAN_AHEAD; ++k) {
        i64 i = first + k * threads_in_grid();
        if (i >= young || !(entries[k] <= bound) || !is_idle(entries[k])) continue;
        if (is_current(entries[k])) queue.candidates[atomicAdd(&queue.header->candidates, 1ull)] = entries[k];
        else queue.young[i] = Entry::none();
      }
    }
  }

  // Takes up to `wanted` victims from a window at the queue's cursor, and from the first `young` young entries.
  // Returns how many it took. If those are fewer, the whole window is used up.
  __device__ __forceinline__ u32 take(const QueueHeader& header, u32 length, i64 young, u32 wanted, i64* rows) const {
    const Entry* window = queue.sides[header.side] + header.cursor;
    auto evict = [&](u32 rank, Entry entry) { rows[rank] = entry.row(), start_afresh(entry.row()); };
    Compaction current(
        barrier, queue.flags, length, [&](u32 i) { return is_current(window[i]); }, [](u32, bool is) { return is; });
    u32 taken = min(current.total, wanted);
    current.for_each([&](u32 i) { return window[i]; }, [&](u32 i, u32 rank, Entry entry) {
      if (rank >= wanted) return;
      if (LFU && young) queue.candidates[rank] = entry;
      else evict(rank, entry);
      if (rank == wanted - 1 && !young) queue.header->cursor = header.cursor + i + 1;
    });
    if (LFU && young) {
      if (thread_in_grid() == 0) queue.header->candidates = taken;
      grid_sync(barrier);
      bool is_last = header.cursor + length == header.length;
      Entry bound = taken == wanted ? queue.candidates[taken - 1] : is_last ? header.limit : window[length - 1];
      nominate_young(young, bound);
      grid_sync(barrier);
      i64 count = queue.header->candidates;
      Entry* sorted = queue.candidates;
      if (count > taken) sorted = EntrySort(barrier, digit_counts, count).run(sorted, queue.sides[!header.side], false);
      taken = min(count, i64(wanted));
      grid_stride(taken, [&](i64 rank) { evict(rank, sorted[rank]); });
      if (thread_in_grid() == 0) queue.header->work += young + SORT_COST * max(count - 2 * i64(wanted), 0ll);
      grid_stride(taken == wanted ? length : 0, [&](i64 i) {
        Entry last = sorted[taken - 1];
        if (window[i] <= last && (i + 1 == length || !(window[i + 1] <= last)))
          queue.header->cursor = header.cursor + i + 1;
      });
    }
    if (taken < wanted && thread_in_grid() == 0) queue.header->cursor = header.cursor + length;
    grid_sync(barrier);
    return taken;
  }

  // Lists the rows of up to `wanted` victims in order, and gives them the usage of a key that has come once.
  // Returns their number after a barrier.
  __device__ __forceinline__ u32 choose(u32 wanted, i64* rows) const {
    u32 chosen = 0;
    bool used_up = false;
    for (int widenings = 0; wanted && clock >= queue.min_idle;) {
      const QueueHeader header = *queue.header;
      bool is_fresh = header.refilled_at == clock;  // No young entry is idle then.
      i64 young = LFU && !is_fresh ? header.young : 0, left = header.length - header.cursor;
      used_up |= !left && !young;
      if (used_up && is_fresh && header.complete) break;
      if (used_up || young > young_room() || (young && header.work > REFILL_COST_PER_ROW * queue.rows + REFILL_COST)) {
        refill();
        used_up = false, widenings = 0;
        continue;
      }
      i64 share = min(i64(wanted - chosen), young ? queue.room - young_room() : queue.room);
      u32 length = min(left, max(share + share / 4, min(4 * share + 256, i64(CHEAP_WINDOW))) << widenings);
      if (!LFU && !(length = idle_length(queue.sides[header.side] + header.cursor, length))) break;
      u32 taken = take(header, length, young, share, rows + chosen);
      if ((chosen += taken) == wanted) return chosen;
      used_up = taken < share && length == left;
      widenings = min(widenings + (taken < share / 2 + 1), 24);
    }
    grid_sync(barrier);
    return chosen;
  }
};

}  // namespace ks::hashing
