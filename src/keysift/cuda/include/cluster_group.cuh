// A thread block cluster as one group, whose warps exchange words through distributed shared memory (DSMEM).
// A cluster may be a single block, and before sm_90 it always is. All of its threads make every call.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"

namespace ks {

// Holds one block scan at a time, and the words that one thread then tells the others.
struct BlockScratch {
  u64 scan[WARP];
  u64 words[4];
};

// An mbarrier counts the bytes that other blocks have sent to this one. A store that signals it costs a fraction of a
// cluster barrier, and leaves the L1 cache alone. In each phase the senders `send`, and then every block calls `wait`.
struct Mbarrier {
  u64 state;

#if __CUDA_ARCH__ >= 900
  __device__ static u32 address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

  __device__ void init() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(address(this))
                 : "memory");
  }
  __device__ static void announce_init() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  __device__ static void wait_for_init() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  __device__ void send(int block, u64* target, u64 value) {
    asm volatile(
        "{ .reg .u32 target, mbar;"
        "mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 mbar, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [target], %3, [mbar]; }" ::"r"(address(target)),
        "r"(address(this)), "r"(block), "l"(value)
        : "memory");
  }

  // Waits until so many words have arrived. `phase` counts the earlier waits on this mbarrier.
  __device__ void wait(int words, int phase) {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(this)), "r"(8 * words) : "memory");
    }
    for (u32 done = 0; !done;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address(this)), "r"(phase & 1)
                   : "memory");
    }
  }
#else
  __device__ void init() {}
  __device__ static void announce_init() {}
  __device__ static void wait_for_init() { cluster_sync(); }
  __device__ void send(int block, u64* target, u64 value) { *cluster_map(target, block) = value; }
  __device__ void wait(int, int) { cluster_sync(); }
#endif
};

// The shared memory of a `ClusterGroup`, which each block has at the same address.
struct alignas(16) DsmemExchange {
  static constexpr int WORDS = 256;  // One exchange carries at most so many.
  u64 inboxes[2][WORDS];
  Mbarrier mbarriers[3];  // Each inbox has one, and `gather` has the third.
};

// The number of blocks must be a power of two, with at most `DsmemExchange::WORDS` warps in all.
template <int THREADS> struct ClusterGroup {
  static constexpr int WARPS = THREADS / WARP;

  DsmemExchange& memory;
  int block_rank = cluster_rank(), size = cluster_size(), exchanges = 0;

  __device__ explicit ClusterGroup(DsmemExchange& memory) : memory(memory) {
    if (size == 1) return;
    if (threadIdx.x == 0) {
      for (Mbarrier& mbarrier : memory.mbarriers) mbarrier.init();
    }
    __syncwarp();
    Mbarrier::announce_init();
  }

  // Call this once, before the first exchange. It is also a barrier for the block.
  __device__ void wait_until_ready() const {
    if (size > 1) Mbarrier::wait_for_init();
    __syncthreads();
  }

  __device__ int warps() const { return size * WARPS; }
  __device__ int warp_rank() const { return block_rank * WARPS + warp_index(); }
  // Divides a count among the blocks, rounding up.
  __device__ int per_block(int count) const { return (count + size - 1) >> (31 - __clz(size)); }

  // In an exchange, every warp sends one word or more, `count` in all, and then all blocks receive them. A warp must
  // read them before it sends again. Two inboxes are enough: nobody can send to the exchange after the next until
  // every warp has sent to the next, and so has finished reading this one.
  __device__ void send(int position, u64 word) {
    u64* target = memory.inboxes[exchanges & 1] + position;
    __syncwarp();
    if (size == 1 && lane_index() == 0) *target = word;
    if (size > 1 && lane_index() < size) memory.mbarriers[exchanges & 1].send(lane_index(), target, word);
    __syncwarp();
  }

  __device__ const u64* receive(int count) {
    if (size == 1) __syncthreads();
    else memory.mbarriers[exchanges & 1].wait(count, exchanges >> 1);
    return memory.inboxes[exchanges++ & 1];
  }

  // Returns every warp's word, in the order of `warp_rank()`.
  __device__ const u64* all_gather(u64 word) {
    send(warp_rank(), word);
    return receive(warps());
  }

  __device__ u64 sum(u64 of_thread) {
    const u64* words = all_gather(warp_sum_u64(of_thread));
    u64 total = 0;
#pragma unroll 1
    for (int at = lane_index(); at < warps(); at += WARP) total += words[at];
    return warp_sum_u64(total);
  }

  __device__ int minimum(int of_thread) {
    const u64* words = all_gather(warp_reduce(of_thread, Min()));
#pragma unroll 1
    for (int at = lane_index(); at < warps(); at += WARP) of_thread = min(of_thread, int(words[at]));
    return warp_reduce(of_thread, Min());
  }

  // Returns the word of the first block's first warp.
  __device__ u64 broadcast(u64 word) { return all_gather(word)[0]; }

  // Appends the other blocks' lists to that of the first block; `before` of the `total` words precede this block's
  // `count`. Call it at most once.
  __device__ void gather(u64* list, int before, int count, int total) {
    if (size == 1) return;
    Mbarrier& mbarrier = memory.mbarriers[2];
    if (block_rank > 0) {
#pragma unroll 1
      for (int at = threadIdx.x; at < count; at += THREADS) mbarrier.send(0, list + before + at, list[at]);
    }
    mbarrier.wait(block_rank == 0 ? total - count : 0, 0);
  }
};

}  // namespace ks
