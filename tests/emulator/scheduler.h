// The interface between an emulated kernel (cuda.h) and the scheduler that runs its threads (scheduler.cpp).
#pragma once

namespace emulator {
using Word = unsigned long long;
struct Dim { unsigned x, y, z; };
struct Position { Dim thread, block, block_size, grid_size; unsigned cluster_rank, cluster_size; };
enum Collective { SHUFFLE, BALLOT, MATCH, SUM, MINIMUM, MAXIMUM, AND, OR };

const Position& position() __attribute__((const));
Word collective(Collective kind, unsigned mask, Word value, int source = 0);
int block_barrier(int vote);  // Returns the number of true votes.
int living_threads();
void cluster_barrier();
void* in_block(const void* shared, int rank);
void give_way();
void maybe_give_way();
void fail(const char* message);
}  // namespace emulator
