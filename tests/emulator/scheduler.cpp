// Runs a grid on the CPU. A CUDA thread is a fiber; a block is an OS thread's fibers, and its shared memory is that
// thread's local storage. Blocks run one after another, except those of a cluster or a cooperative grid.
// A released warp runs ahead as far as it can, and atomics switch threads at random, to bring out missing barriers.
#include "scheduler.h"

#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

extern "C" void switch_stack(void** save, void* load);
asm(R"(.text
.local switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = (64 << 10) + 64, MAX_THREADS = 1024;
constexpr std::chrono::seconds PATIENCE{60};

struct Grid {
  void (*kernel)(const Word*);
  char* (*anchor)();  // A thread-local variable of the kernel's library.
  const Word* arguments;
  Dim size;
  unsigned block_size, cluster_size, plane;
  std::chrono::steady_clock::time_point deadline;
  std::atomic<const char*> error{nullptr};
};

struct Cluster {
  explicit Cluster(unsigned size) : barrier(size), anchors(size) {}
  std::barrier<> barrier;
  std::vector<char*> anchors;
};

struct Fiber {
  Position position;
  void* stack;
  Collective kind;
  unsigned mask;  // Nonzero while it waits in a collective.
  int source;
  Word value, result;
};

struct Block {
  Grid* grid;
  Cluster* cluster;
  std::vector<Fiber> fibers;
  std::deque<Fiber*> ready;
  std::vector<Fiber*> at_barrier, at_cluster_barrier;
  unsigned living_lanes[32];
  int living, votes;
  unsigned random, turns;
  Fiber* current;
  void* stack;
};

__attribute__((tls_model("initial-exec"))) thread_local Block* block;

void suspend() { switch_stack(&block->current->stack, block->stack); }

void release(std::vector<Fiber*>& waiting, Word result) {
  std::sort(waiting.begin(), waiting.end());
  if (++block->turns % 2) std::reverse(waiting.begin(), waiting.end());
  for (Fiber* fiber : waiting) fiber->result = result, block->ready.push_back(fiber);
  waiting.clear();
}

void try_release_block() {
  if (block->living && int(block->at_barrier.size()) == block->living) {
    release(block->at_barrier, block->votes);
    block->votes = 0;
  }
}

void try_release_warp(int warp, unsigned mask) {
  Fiber* lanes = &block->fibers[warp * 32];
  unsigned members = mask & block->living_lanes[warp];
  auto each = [&](auto action) { for (unsigned rest = members; rest; rest &= rest - 1) action(__builtin_ctz(rest)); };
  if (!members || lanes[__builtin_ctz(members)].mask != mask || lanes[31 - __builtin_clz(members)].mask != mask) return;
  bool complete = true;
  each([&](int lane) { complete &= lanes[lane].mask == mask; });
  if (!complete) return;
  Collective kind = lanes[__builtin_ctz(members)].kind;
  Word total = kind == MINIMUM || kind == AND ? ~0ull : 0;
  each([&](int lane) {
    Word value = lanes[lane].value;
    if (lanes[lane].kind != kind) block->grid->error = "the lanes of a warp met in different collectives";
    if (kind == BALLOT) total |= Word(value != 0) << lane;
    if (kind == SUM) total += value;
    if (kind == MINIMUM) total = std::min(total, value);
    if (kind == MAXIMUM) total = std::max(total, value);
    if (kind == AND) total &= value;
    if (kind == OR) total |= value;
  });
  bool rising = (block->random = block->random * 1664525 + 1013904223) >> 31;
  size_t queued = 0;
  each([&](int lane) {
    Fiber& fiber = lanes[lane];
    fiber.result = total;
    if (kind == SHUFFLE) fiber.result = members >> fiber.source & 1 ? lanes[fiber.source].value : 0xa5a5a5a5a5a5a5a5;
    if (kind == MATCH) each([&](int other) { fiber.result |= Word(lanes[other].value == fiber.value) << other; });
    fiber.mask = 0;
    block->ready.push_front(&fiber);
    ++queued;
  });
  if (rising) std::reverse(block->ready.begin(), block->ready.begin() + queued);
}

void fiber_main() {
  block->grid->kernel(block->grid->arguments);
  int thread = block->current->position.thread.x, warp = thread / 32;
  --block->living;
  block->living_lanes[warp] &= ~(1u << thread % 32);
  for (unsigned rest = block->living_lanes[warp]; rest; rest &= rest - 1)
    if (unsigned mask = block->fibers[warp * 32 + __builtin_ctz(rest)].mask) try_release_warp(warp, mask);
  try_release_block();
  suspend();
}

void poison_shared_memory(char* anchor) {
  dl_iterate_phdr([](dl_phdr_info* library, size_t, void* anchor) {
    char* start = static_cast<char*>(library->dlpi_tls_data);
    for (int i = 0; start && i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      if (segment.p_type == PT_TLS && start <= anchor && anchor < start + segment.p_memsz)
        return memset(start, 0xa5, segment.p_memsz), 1;
    }
    return 0;
  }, anchor);
}

void run_block(Grid& grid, Cluster& cluster, unsigned index, char* stacks) {
  Block state{&grid, &cluster, std::vector<Fiber>(grid.block_size)};
  block = &state;
  state.living = grid.block_size;
  state.random = state.turns = index;
  unsigned rank = index % grid.cluster_size;
  poison_shared_memory(cluster.anchors[rank] = grid.anchor());
  for (unsigned thread = 0; thread < grid.block_size; ++thread) {
    Fiber& fiber = state.fibers[thread];
    fiber.position = {{thread, 0, 0}, {index % grid.size.x, index / grid.size.x, grid.plane}, {grid.block_size, 1, 1},
                      grid.size, rank, grid.cluster_size};
    void** top = reinterpret_cast<void**>(stacks + (thread + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fiber.stack = top - 8;
    state.living_lanes[thread / 32] |= 1u << thread % 32;
    index % 2 ? state.ready.push_front(&fiber) : state.ready.push_back(&fiber);
  }
  while (state.living && !grid.error) {
    if (!state.ready.empty()) {
      state.current = state.ready.front();
      state.ready.pop_front();
      switch_stack(&state.stack, state.current->stack);
    } else if (int(state.at_cluster_barrier.size()) == state.living) {
      cluster.barrier.arrive_and_wait();
      release(state.at_cluster_barrier, 0);
    } else {
      grid.error = "deadlock: threads wait at a barrier or collective that others never reach";
    }
  }
  cluster.anchors[rank] = nullptr;
  cluster.barrier.arrive_and_drop();
}

char* stacks_of(unsigned worker) {
  static std::vector<char*> all;
  while (all.size() <= worker)
    all.push_back(static_cast<char*>(mmap(nullptr, STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)));
  return all[worker];
}

}  // namespace

const Position& position() { return block->current->position; }
int living_threads() { return block->living; }

void fail(const char* message) {
  block->grid->error = message;
  suspend();
}

Word collective(Collective kind, unsigned mask, Word value, int source) {
  Fiber& fiber = *block->current;
  if (!(mask >> fiber.position.thread.x % 32 & 1)) fail("a lane is not in the mask of its own collective");
  fiber.kind = kind, fiber.mask = mask, fiber.value = value, fiber.source = source;
  try_release_warp(fiber.position.thread.x / 32, mask);
  suspend();
  return fiber.result;
}

int block_barrier(int vote) {
  block->votes += vote != 0;
  block->at_barrier.push_back(block->current);
  try_release_block();
  suspend();
  return block->current->result;
}

void cluster_barrier() {
  block->at_cluster_barrier.push_back(block->current);
  suspend();
}

void* in_block(const void* shared, int rank) {
  const auto& anchors = block->cluster->anchors;
  if (unsigned(rank) >= anchors.size() || !anchors[rank]) fail("mapped the memory of a block that is not running");
  return anchors[rank] + (static_cast<const char*>(shared) - anchors[position().cluster_rank]);
}

void give_way() {
  if (std::chrono::steady_clock::now() > block->grid->deadline) fail("a thread waited for a minute");
  if (block->ready.empty() || ++block->turns % 256 == 0) std::this_thread::yield();
  block->ready.push_back(block->current);
  suspend();
}

void maybe_give_way() {
  if ((block->random = block->random * 1664525 + 1013904223) >> 30) return;
  block->ready.push_back(block->current);
  suspend();
}

// Runs one plane of a grid. Returns an error message, or null.
extern "C" const char* launch(void (*kernel)(const Word*), char* (*anchor)(), const Word* arguments, unsigned grid_x,
                              unsigned grid_y, unsigned block_size, unsigned cluster_size, int cooperative,
                              unsigned plane) {
  static std::mutex one_grid;
  std::lock_guard lock(one_grid);
  Grid grid{kernel, anchor, arguments, {grid_x, grid_y, 1}, block_size, cluster_size, plane};
  unsigned blocks = grid_x * grid_y, together = cooperative ? blocks : cluster_size;
  for (unsigned first = 0; first < blocks && !grid.error; first += together) {
    grid.deadline = std::chrono::steady_clock::now() + PATIENCE;
    std::vector<std::unique_ptr<Cluster>> clusters;
    for (unsigned i = 0; i < together; i += cluster_size) clusters.push_back(std::make_unique<Cluster>(cluster_size));
    std::vector<std::jthread> workers;
    for (unsigned i = 1; i < together; ++i)
      workers.emplace_back(run_block, std::ref(grid), std::ref(*clusters[i / cluster_size]), first + i, stacks_of(i));
    run_block(grid, *clusters[0], first, stacks_of(0));
  }
  return grid.error;
}

}  // namespace emulator
