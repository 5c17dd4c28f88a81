// The blocks that work on one row: a cluster, or a single block. All of their threads make every call.
#pragma once
#include "cuda/include/collective.cuh"
#include "cuda/include/sync.cuh"

constexpr int THREADS = 512;
constexpr int WARPS = THREADS / WARP;
constexpr int INBOX = 256;  // Words; a multiple of the largest team's warps.

// Three 32-bit reductions, which are single instructions from sm_80 on.
__device__ __forceinline__ u64 warp_sum(u64 value) {
  u64 low = warp_reduce(u32(value) & 0xffffff, Plus()), middle = warp_reduce(u32(value >> 24) & 0xffffff, Plus());
  return low + (middle << 24) + (u64(warp_reduce(u32(value >> 48), Plus())) << 48);
}

// For one block scan at a time, and what one thread then tells the others.
struct Noticeboard {
  u64 scan[WARP];
  u64 words[4];
};

// The block's amounts, laid end to end in order of thread. It is cheaper than a scan: one warp at most needs more
// than sums. A barrier must pass before `board.scan` is used again.
struct Line {
  u64 own, of_warp, before_warp, total;

  __device__ Line(u64 own, Noticeboard& board) : own(own), of_warp(warp_sum(own)) {
    if (lane_index() == 0) board.scan[warp_index()] = of_warp;
    __syncthreads();
    u64 of_lane = lane_index() < WARPS ? board.scan[lane_index()] : 0;
    before_warp = warp_sum(lane_index() < warp_index() ? of_lane : 0);
    total = warp_sum(of_lane);
  }

  // How far into this thread's amount a point lies; `own` or more if it lies elsewhere.
  __device__ u64 offset_of(u64 point) const {
    if (point - before_warp >= of_warp) return own;
    return point - before_warp - (warp_inclusive_sum(own) - own);
  }
};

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

struct alignas(16) Mailroom {
  u64 inboxes[2][INBOX];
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

  // Call once, before the first exchange. It is also a barrier for the block.
  __device__ void assemble() const {
    if (size > 1) Doorbell::await_installed();
    __syncthreads();
  }

  __device__ int warps() const { return size * WARPS; }
  __device__ int warp() const { return rank * WARPS + warp_index(); }
  __device__ int divide(int count) const { return (count + size - 1) >> (31 - __clz(size)); }

  // An exchange: every warp posts one word or more, `count` in all, and then all blocks receive them. Read them
  // before posting again. Two inboxes are enough: nobody can post to the exchange after the next until every warp
  // has posted to the next, and so has finished reading this one.
  __device__ void post(int position, u64 word) {
    u64* target = mail.inboxes[exchanges & 1] + position;
    __syncwarp();
    if (size == 1 && lane_index() == 0) *target = word;
    if (size > 1 && lane_index() < size) mail.doorbells[exchanges & 1].send(lane_index(), target, word);
    __syncwarp();
  }

  __device__ const u64* receive(int count) {
    if (size == 1) __syncthreads();
    else mail.doorbells[exchanges & 1].receive(count, exchanges >> 1);
    return mail.inboxes[exchanges++ & 1];
  }

  // Every warp's word, by `warp()`.
  __device__ const u64* exchange(u64 word) {
    post(warp(), word);
    return receive(warps());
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
