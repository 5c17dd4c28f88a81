// A `Row` reads the scores of one task, which is one head of one row, and writes its results.
#pragma once
#include "cuda/include/half.cuh"
#include "cuda/include/order.cuh"
#include "cuda/include/ptx.cuh"
#include "selection/cuda/arguments.py.cuh"
#include "selection/tuning.py.cuh"

namespace ks::selection {

// EQUAL rows have no `row_ptr`. GROUPED rows were made from unsorted groups, and have an `origin`.
enum RowLayout { EQUAL, RAGGED, GROUPED };

// The kernels are specialised on this. A `Position` counts scores, tasks and results with a bit to spare. With
// `bool` for `Index`, winners are marked in a mask. With several HEADS, a task's scores are not adjacent.
template <class T, class Position_, class Index_, bool LARGEST_, RowLayout ROWS_, bool HEADS_>
struct Variant {
  using Type = T;
  using Score = Bits<T>;
  using Key = Conditional<sizeof(T) == 8, u64, u32>;  // The best score has the least sort key.
  using Position = Position_;
  using Index = Index_;
  static constexpr RowLayout ROWS = ROWS_;
  static constexpr bool MASK = is_same<Index, bool>, LARGEST = LARGEST_, HEADS = HEADS_;

  static constexpr Score HIGHEST = is_float<T> ? INFINITY_BITS<T> : Score(~SIGN_BIT<T>);
  static constexpr Score PADDING = LARGEST ? INFINITY_BITS<T> | SIGN_BIT<T> : HIGHEST;
  static constexpr Score WORST_SCORE = LARGEST ? PADDING : Score(~SIGN_BIT<T>);  // Among floats it may be a NaN.
};

template <class V> using KeyOf = typename V::Key;
template <class V> using PositionOf = typename V::Position;
template <class V> constexpr KeyOf<V> WORST = ~KeyOf<V>(0);

struct Job { KS_FIELDS(selection, Job) };

// Calls use(array) with the array's own type, which is given as a `NumberType`.
template <class Use> __device__ __forceinline__ void with_type(const void* array, int type, Use use) {
  if (type == I64) return use(static_cast<const i64*>(array));
  if (type == I32) return use(static_cast<const i32*>(array));
  switch (type) {
    case I8: return use(static_cast<const i8*>(array));
    case U8: return use(static_cast<const u8*>(array));
    case I16: return use(static_cast<const i16*>(array));
    case U16: return use(static_cast<const u16*>(array));
    case U32: return use(static_cast<const u32*>(array));
    case U64: return use(static_cast<const u64*>(array));
    case F16: return use(static_cast<const f16*>(array));
    case BF16: return use(static_cast<const bf16*>(array));
    case F32: return use(static_cast<const f32*>(array));
    default: return use(static_cast<const f64*>(array));
  }
}

// Returns any number as a count from 0 to `limit`.
template <class T, class Position> __device__ __forceinline__ Position clamp_count(T number, Position limit) {
  if constexpr (is_same<T, f16> || is_same<T, bf16>) return clamp_count(to_f32(number), limit);
  else if constexpr (is_float<T>) return number > 0 ? Position(number < f64(limit) ? f64(number) : f64(limit)) : 0;
  else return number > 0 ? Position(min(u64(number), u64(limit))) : 0;
}

template <class V>
struct Row {
  using Score = typename V::Score;
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;
  using Index = Conditional<sizeof(Position) == 8, i64, i32>;

  const Job& job;
  Position task, begin, length;
  Position k;  // It is at most `length`.

  // Whatever `row_ptr` holds, the row lies inside `scores`. A task past the last is an empty row.
  __device__ __forceinline__ static Row load(const Job& job, Position task) {
    const Position row = V::HEADS ? task / Position(job.heads) : task;
    Position begin = 0, end = 0, k = job.k;
    if (task < Position(job.tasks)) {
      const Position edges = job.edges;
      const auto read = [&](auto* row_ptr) {
        begin = clamp_count(row_ptr[row], edges);
        end = clamp_count(row_ptr[row + 1], edges);
      };
      if constexpr (V::ROWS == RAGGED) {
        with_type(job.row_ptr, job.row_ptr_type, read);
      } else if constexpr (V::ROWS == GROUPED) {
        read(static_cast<const Position*>(job.row_ptr));
      } else {
        begin = row * Position(job.length);
        end = begin + Position(job.length);
      }
      if (V::MASK && job.row_k) {
        with_type(job.row_k, job.row_k_type, [&](auto* row_k) { k = clamp_count(row_k[row], edges); });
      }
    }
    const Position length = end > begin ? end - begin : 0;
    return {job, task, begin, length, min(k, length)};
  }

  __device__ __forceinline__ Row of_lane(int lane) const {
    const auto get = [&](Position mine) { return __shfl_sync(ALL_LANES, mine, lane); };
    return {job, get(task), get(begin), get(length), get(k)};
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
  __device__ __forceinline__ Key operator[](Position i) const { return key(score(i)); }

  __device__ __forceinline__ Key key(Score score) const {
    using T = typename V::Type;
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
    return i >= length ? -1 : Index(V::ROWS == EQUAL ? i : edge(i));
  }

  __device__ __forceinline__ void write(Position rank, Position i) const {
    store(job, (task / heads() * Position(job.width) + rank) * heads() + head(), value(i), index(i));
  }

  __device__ __forceinline__ static void store(const Job& job, Position slot, Score value, Index index) {
    static_cast<Score*>(job.values)[slot] = value;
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
    else return key < other.key || (key == other.key && position < other.position);
  }
};

}  // namespace ks::selection
