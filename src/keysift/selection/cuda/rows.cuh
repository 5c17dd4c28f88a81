// A `Row` reads the scores of one task, which is one head of one row, and writes its results.
#pragma once
#include "cuda/include/ptx.cuh"
#include "selection/cuda/random.cuh"
#include "selection/tuning.py.cuh"

namespace ks::selection {

// EQUAL rows have no `row_ptr`. GROUPED rows were made from unsorted groups, and have an `origin`. JOINED rows are
// those of a batch of graphs, each of which counts positions from its own first score.
enum RowLayout { EQUAL, RAGGED, GROUPED, JOINED };

// Winners are marked in a mask, or listed best first, or in order of position. So are those of a DRAW, whose scores
// are weights, and which has no values.
enum Goal { MARK, BY_RANK, BY_POSITION, DRAW };

// The kernels are specialised on this. A `Position` counts scores, tasks and results with a bit to spare. With
// several HEADS, a task's scores are not adjacent.
template <class T, class Position_, class Index_, bool LARGEST_, RowLayout ROWS_, bool HEADS_, Goal GOAL>
struct Variant {
  using Type = T;
  using Score = Bits<T>;
  using Key = Conditional<sizeof(T) == 8, u64, u32>;  // The best score has the least sort key.
  using Position = Position_;
  using Index = Index_;
  static constexpr RowLayout ROWS = ROWS_;
  static constexpr bool MASK = GOAL == MARK, SORTED = GOAL == BY_RANK, DRAWN = GOAL == DRAW;
  static constexpr bool LARGEST = LARGEST_, HEADS = HEADS_;

  static constexpr Score HIGHEST = is_float<T> ? INFINITY_BITS<T> : Score(~SIGN_BIT<T>);
  static constexpr Score PADDING = LARGEST ? INFINITY_BITS<T> | SIGN_BIT<T> : HIGHEST;
  static constexpr Score WORST_SCORE = LARGEST ? PADDING : Score(~SIGN_BIT<T>);  // Among floats it may be a NaN.
};

template <class V> using KeyOf = typename V::Key;
template <class V> using PositionOf = typename V::Position;
template <class V> constexpr KeyOf<V> WORST = ~KeyOf<V>(0);

template <class V> __device__ __forceinline__ typename V::Score reversed_if_largest(typename V::Score key) {
  return V::LARGEST ? ~key : key;
}

// These keys are as wide as the scores, and unlike `Row::key` they have an inverse.
template <class V> __device__ __forceinline__ KeyOf<V> key_of(typename V::Score score) {
  return reversed_if_largest<V>(ordered<typename V::Type>(score));
}

template <class V> __device__ __forceinline__ typename V::Score score_of(KeyOf<V> key) {
  return from_ordered<typename V::Type>(reversed_if_largest<V>(key));
}

struct Graphs { KS_FIELDS(selection, Graphs) };
struct Job { KS_FIELDS(selection, Job) };

template <class V>
struct Row {
  using Score = typename V::Score;
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  using Index = Conditional<sizeof(Position) == 8, i64, i32>;

  const Job& job;
  Position task, begin, length;
  Position k;  // It is at most `length`.
  u64 stream;  // Only a draw has one.

  __device__ __forceinline__ static Position graph_of(const Job& job, Position task) {
    return V::ROWS == JOINED ? task / Position(job.graphs.rows * (V::HEADS ? job.heads : 1)) : 0;
  }

  // Whatever `row_ptr` holds, the row lies inside `scores`. A task past the last is an empty row.
  __device__ __forceinline__ static Row load(const Job& job, Position task) {
    Position row = V::HEADS ? task / Position(job.heads) : task, begin = 0, end = 0, k = job.k;
    bool exists = task < Position(job.tasks);
    const u64 stream = V::DRAWN && exists ? job.random.stream(task) : 0;
    if (V::ROWS == RAGGED && !V::MASK && job.rows.address && exists) {
      const u64 wanted = job.rows.word(row);
      row = wanted, exists = wanted < u64(job.stored_rows);
    }
    if (exists) {
      const Position edges = V::ROWS == JOINED ? job.graphs.edges : job.edges, length = job.length;
      const Position graph = graph_of(job, task), bound = row + graph * Position(job.graphs.bounds - job.graphs.rows);
      const auto read = [&](auto* row_ptr) {
        begin = graph * edges + clamp_count(row_ptr[bound], edges);
        end = graph * edges + clamp_count(row_ptr[bound + 1], edges);
      };
      if constexpr (V::ROWS == RAGGED || V::ROWS == JOINED) {
        job.row_ptr.with_type(read);
      } else if constexpr (V::ROWS == GROUPED) {
        read(static_cast<const Position*>(job.row_ptr.address));
      } else {
        begin = row * Position(job.stride);
        end = begin + (job.lengths.address ? job.lengths.count(row, length) : length);
      }
      if (V::MASK && job.row_k.address) k = job.row_k.count(row, edges);
    }
    const Position length = end > begin ? end - begin : 0;
    return {job, task, begin, length, min(k, length), stream};
  }

  __device__ __forceinline__ Row of_lane(int lane) const {
    const auto get = [&](auto mine) { return __shfl_sync(ALL_LANES, mine, lane); };
    return {job, get(task), get(begin), get(length), get(k), V::DRAWN ? get(stream) : 0};
  }

  __device__ Position head() const { return V::HEADS ? task % Position(job.heads) : 0; }
  __device__ Position heads() const { return V::HEADS ? job.heads : 1; }

  // Returns the position of the row's score `i` in the caller's array.
  __device__ __forceinline__ Position edge(Position i) const {
    return V::ROWS == GROUPED ? static_cast<const Position*>(job.origin)[begin + i] : begin + i;
  }

  __device__ __forceinline__ const Score* address(Position i) const {
    const Score* scores = static_cast<const Score*>(job.scores);
    return V::HEADS ? scores + (edge(i) * heads() + head()) : scores + (begin + i);
  }

  __device__ __forceinline__ Score score(Position i) const { return __ldg(address(i)); }

  // Returns the sort key of score `i`. Only a draw looks at `i`.
  __device__ __forceinline__ Key key(Score score, Position i) const {
    using T = typename V::Type;
    if constexpr (V::DRAWN) return race_key<T>(score, stream, i);
#ifdef __CUDA_ARCH__
    // This halves the instructions of `ordered`: adding zero turns -0.0 into 0.0, and any NaN into 0x7fffffff.
    if constexpr (is_float<T> && sizeof(T) <= 4) {
      const i32 bits = __float_as_int(__fadd_rn(to_f32(bit_cast<T>(score)), 0.0f));
      Key key;  // It becomes bits ^ (sign | top bit), or its complement.
      asm("lop3.b32 %0, %1, %2, 0x80000000, %3;"
          : "=r"(key) : "r"(bits), "r"(bits >> 31), "n"(V::LARGEST ? 0xe1 : 0x1e));
      return key >> (is_same<T, bf16> ? 16 : is_same<T, f16> ? 13 : 0);
    }
#endif
    return Score(V::LARGEST ? ~ordered<T>(score) : ordered<T>(score));
  }

  // Says whether a key is that of an entry without weight, which is never drawn.
  __device__ __forceinline__ static bool is_weightless(Key key) { return V::DRAWN && key == WORST<V>; }

  // Starts to fetch the line that holds score `i`, if the row has one.
  __device__ __forceinline__ void prefetch(Position i) const {
    if (!V::HEADS && i < length) ks::prefetch(address(i));
  }

  __device__ __forceinline__ void mark(Position i) const {
    static_cast<u8*>(job.values)[edge(i) * heads() + head()] = 1;
  }

  // These return what the caller sees of score `i`. Past the row's end that is padding.
  __device__ __forceinline__ Score value(Position i) const { return i < length ? score(i) : V::PADDING; }
  __device__ __forceinline__ Index index(Position i) const {
    return i >= length ? -1 : Index(V::ROWS == EQUAL ? i : edge(i) - graph_of(job, task) * Position(job.graphs.edges));
  }

  __device__ __forceinline__ Position slot(Position rank) const {
    return (task / heads() * Position(job.width) + rank) * heads() + head();
  }

  __device__ __forceinline__ void write(Position rank, Position i) const { store(job, slot(rank), value(i), index(i)); }

  __device__ __forceinline__ static void store(const Job& job, Position slot, Score value, Index index) {
    if constexpr (!V::DRAWN) static_cast<Score*>(job.values)[slot] = value;
    static_cast<typename V::Index*>(job.indices)[slot] = index;
  }

  __device__ __forceinline__ void pad(Position first_rank, u32 step) const {
#pragma unroll 1
    for (Position rank = first_rank; rank < Position(job.width); rank += step) write(rank, length);
  }
};

// A score that passed the threshold waits in this form to be sorted.
template <class V>
struct alignas(8) SortItem {
  PositionOf<V> position;
  KeyOf<V> key;

  __device__ __forceinline__ bool beats(const SortItem& other) const {
    if constexpr (sizeof(SortItem) == 8) return bit_cast<u64>(*this) < bit_cast<u64>(other);
    else return (key < other.key) | ((key == other.key) & (position < other.position));
  }
};

}  // namespace ks::selection
