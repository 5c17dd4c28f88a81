// The blocks that work on one row: a cluster, or a single block. All of their threads make every call.
#pragma once
#include "runtime/collective.cuh"
#include "runtime/sync.cuh"

constexpr int THREADS = 512;
constexpr int WARPS = THREADS / WARP;
constexpr int LARGEST_TEAM = 16;

// Three 32-bit reductions, which are single instructions from sm_80 on.
__device__ __forceinline__ u64 warp_sum(u64 value) {
  u64 low = warp_reduce(u32(value) & 0xffffff, Plus()), middle = warp_reduce(u32(value >> 24) & 0xffffff, Plus());
  return low + (middle << 24) + (u64(warp_reduce(u32(value >> 48), Plus())) << 48);
}

// Counts the bytes that other blocks have sent here. A store that signals it costs a fraction of a cluster barrier,
// and leaves the L1 cache alone. Each use is `send` by the senders, then `receive` by every block.
struct Doorbell {
  u64 state;

#if __CUDA_ARCH__ >= 900
  __device__ static u32 address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

  __device__ void install() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(address(this))
                 : "memory");
  }
  __device__ static void announce_installed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  __device__ static void await_installed() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  __device__ void send(int block, u64* target, u64 value) {
    asm volatile(
        "{ .reg .u32 target, bell;"
        "mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 bell, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [target], %3, [bell]; }" ::"r"(address(target)),
        "r"(address(this)), "r"(block), "l"(value)
        : "memory");
  }

  // `use` counts this doorbell's earlier uses.
  __device__ void receive(int words, int use) {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(this)), "r"(8 * words) : "memory");
    }
    for (u32 rung = 0; !rung;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(rung)
                   : "r"(address(this)), "r"(use & 1)
                   : "memory");
    }
  }
#else
  __device__ void install() {}
  __device__ static void announce_installed() {}
  __device__ static void await_installed() { cluster_sync(); }
  __device__ void send(int block, u64* target, u64 value) { *cluster_map(target, block) = value; }
  __device__ void receive(int, int) { cluster_sync(); }
#endif
};

struct Mailroom {
  u64 inboxes[2][LARGEST_TEAM * WARPS];
  Doorbell doorbells[3];  // One for each inbox, and one for `collect`.
};

struct Team {
  Mailroom& mail;
  int rank = cluster_rank(), size = cluster_size(), exchanges = 0;

  __device__ explicit Team(Mailroom& mail) : mail(mail) {
    if (size == 1) return;
    if (threadIdx.x == 0) {
      for (Doorbell& doorbell : mail.doorbells) doorbell.install();
    }
    __syncwarp();
    Doorbell::announce_installed();
  }

  // Call once, before the first exchange.
  __device__ void assemble() const {
    if (size > 1) Doorbell::await_installed();
  }

  __device__ int warps() const { return size * WARPS; }
  __device__ int warp() const { return rank * WARPS + warp_index(); }
  __device__ int divide(int count) const { return (count + size - 1) >> (31 - __clz(size)); }

  // Every warp's word, by `warp()`, to read before the next exchange. Two inboxes are enough: nobody can send the
  // exchange after the next until every warp has sent the next, and so has finished reading this one.
  __device__ const u64* exchange(u64 word) {
    int turn = exchanges & 1;
    u64* inbox = mail.inboxes[turn];
    __syncwarp();
    if (size == 1) {
      if (lane_index() == 0) inbox[warp()] = word;
      __syncthreads();
    } else {
      if (lane_index() < size) mail.doorbells[turn].send(lane_index(), inbox + warp(), word);
      mail.doorbells[turn].receive(warps(), exchanges >> 1);
    }
    ++exchanges;
    return inbox;
  }

  __device__ u64 sum(u64 of_thread) {
    const u64* words = exchange(warp_sum(of_thread));
    u64 total = 0;
#pragma unroll 1
    for (int at = lane_index(); at < warps(); at += WARP) total += words[at];
    return warp_sum(total);
  }

  // The word of the first block's first warp.
  __device__ u64 broadcast(u64 word) { return exchange(word)[0]; }

  // Appends the other blocks' lists to that of the first block; `before` of the `total` words precede this block's
  // `count`. Call at most once.
  __device__ void collect(u64* list, int before, int count, int total) {
    if (size == 1) return;
    Doorbell& doorbell = mail.doorbells[2];
    if (rank > 0) {
#pragma unroll 1
      for (int at = threadIdx.x; at < count; at += THREADS) doorbell.send(0, list + before + at, list[at]);
    }
    doorbell.receive(rank == 0 ? total - count : 0, 0);
  }
};
