// One call's arrays, and a view of one of its rows. A "task" is one head of one row.
#pragma once
#include "runtime/half.cuh"
#include "runtime/order.cuh"

// What the kernels are specialised on. WIDE: 2^31 scores or tasks, or more. MASK: mark the winners instead of
// listing them. HEADS: more than one, so that a task's scores are not adjacent.
template <class T, bool WIDE, bool MASK_, bool HEADS_>
struct Variant {
  using Type = T;
  using Score = Bits<T>;
  using Key = Conditional<sizeof(T) == 8, u64, u32>;  // The less, the better.
  using Position = Conditional<WIDE, u64, u32>;
  static constexpr bool MASK = MASK_, HEADS = HEADS_;
};

template <class V> using KeyOf = typename V::Key;
template <class V> using PositionOf = typename V::Position;
template <class V> constexpr KeyOf<V> WORST = ~KeyOf<V>(0);

struct Job {
  const void* row_ptr;  // Null where all rows have `length` scores.
  const void* scores;   // Row after row; but with `origin` and several heads, in the caller's order.
  const void* row_k;    // Null where all rows keep `k`.
  const void* origin;   // For rows made by grouping: the caller's position of each score.
  void* values;         // Or the mask, which starts as all false.
  void* indices;
  i64 tasks, edges, heads, length, k;
  i64 row_ptr_type, row_k_type, index_bytes;
  u64 flip;     // All ones for the largest scores.
  u64 padding;  // The bits of the value that fills short rows.
};

// Element `i` as a number from 0 to `limit`. `type` is a place in `dtypes.NUMBERS`.
__device__ __forceinline__ u64 read_count(const void* array, i64 type, u64 i, u64 limit) {
  const auto at = [&](auto like) { return static_cast<const decltype(like)*>(array)[i]; };
  const auto whole = [&](f64 number) { return number > 0 ? i64(number < f64(limit) ? number : f64(limit)) : 0; };
  i64 number;
  if (type == 6) number = at(i64());
  else if (type == 4) number = at(i32());
  else if (type == 7) number = min(at(u64()), limit);
  else if (type < 6) number = type == 0 ? at(i8()) : type == 1 ? at(u8()) : type == 2 ? at(i16()) : type == 3 ? at(u16()) : i64(at(u32()));
  else number = whole(type == 8 ? to_f32(at(f16())) : type == 9 ? to_f32(at(bf16())) : type == 10 ? at(f32()) : at(f64()));
  return number < 0 ? 0 : min(u64(number), limit);
}

template <class T> __device__ __forceinline__ int bit_length(T value) {
  if constexpr (sizeof(T) == 8) return 64 - __clzll(value);
  else return 32 - __clz(value);
}

template <class V>
struct Row {
  using Score = typename V::Score;
  using Key = KeyOf<V>;
  using Position = PositionOf<V>;

  const Job& job;
  Position task, begin, length;
  Position k;  // At most `length`.

  // Whatever `row_ptr` holds, the row lies inside `scores`. A task past the last is an empty row.
  __device__ __forceinline__ static Row load(const Job& job, Position task) {
    if (task >= Position(job.tasks)) return {job, task, 0, 0, 0};
    const Position row = V::HEADS ? task / Position(job.heads) : task;
    Position begin = row * Position(job.length), end = begin + Position(job.length);
    if (job.row_ptr) {
      begin = read_count(job.row_ptr, job.row_ptr_type, row, job.edges);
      end = read_count(job.row_ptr, job.row_ptr_type, row + 1, job.edges);
    }
    const Position length = end > begin ? end - begin : 0;
    const bool own_k = V::MASK && job.row_k;
    return {job, task, begin, length, Position(own_k ? read_count(job.row_k, job.row_k_type, row, length) : min(u64(job.k), u64(length)))};
  }

  __device__ __forceinline__ Row of_lane(int lane) const {
    const auto get = [&](Position mine) { return __shfl_sync(ALL_LANES, mine, lane); };
    return {job, get(task), get(begin), get(length), get(k)};
  }

  __device__ Position head() const { return V::HEADS ? task % Position(job.heads) : 0; }
  __device__ Position heads() const { return V::HEADS ? job.heads : 1; }

  // The caller's position of the row's score `i`.
  __device__ __forceinline__ Position edge(Position i) const {
    return job.origin ? static_cast<const Position*>(job.origin)[begin + i] : begin + i;
  }

  __device__ __forceinline__ const Score* address(Position i) const {
    const Score* scores = static_cast<const Score*>(job.scores);
    return V::HEADS ? scores + (edge(i) * heads() + head()) : scores + begin + i;
  }

  __device__ __forceinline__ Score score(Position i) const { return __ldg(address(i)); }
  __device__ __forceinline__ Key operator[](Position i) const { return key(score(i)); }

  __device__ __forceinline__ Key key(Score score) const {
    using T = typename V::Type;
#ifdef __CUDA_ARCH__
    // The order of `ordered` in half the instructions: adding zero turns -0.0 into 0.0, and any NaN into 0x7fffffff.
    if constexpr (is_float<T> && sizeof(T) <= 4) {
      const i32 bits = __float_as_int(__fadd_rn(to_f32(bit_cast<T>(score)), 0.0f));
      return (bits ^ (bits >> 31 | 0x80000000u) ^ Key(job.flip)) >> (is_same<T, bf16> ? 16 : is_same<T, f16> ? 13 : 0);
    }
#endif
    return Score(ordered<T>(score) ^ job.flip);
  }

  // Starts to fetch the line that holds score `i`, if the row has one.
  __device__ __forceinline__ void prefetch(Position i) const {
#ifdef __CUDA_ARCH__
    if (!V::HEADS && i < length) asm volatile("prefetch.global.L2 [%0];" ::"l"(address(i)));
#endif
  }

  __device__ __forceinline__ void mark(Position i) const {
    static_cast<u8*>(job.values)[edge(i) * heads() + head()] = 1;
  }

  // Score `i` becomes the result of this rank. Past the row's end, padding does.
  __device__ __forceinline__ void write(u64 rank, Position i) const {
    const u64 slot = (u64(task / heads()) * job.k + rank) * heads() + head();
    const bool real = i < length;
    const i64 index = !real ? -1 : i64(job.row_ptr ? edge(i) : i);
    static_cast<Score*>(job.values)[slot] = real ? score(i) : Score(job.padding);
    if (job.index_bytes == 8) static_cast<i64*>(job.indices)[slot] = index;
    else static_cast<i32*>(job.indices)[slot] = index;
  }

  __device__ __forceinline__ void pad(u64 first_rank, u32 step) const {
#pragma unroll 1
    for (u64 rank = first_rank; rank < u64(job.k); rank += step) write(rank, length);
  }
};

// A score that may be among the results.
template <class V>
struct alignas(8) Candidate {
  PositionOf<V> position;
  KeyOf<V> key;

  __device__ __forceinline__ bool beats(const Candidate& other) const {
    if constexpr (sizeof(Candidate) == 8) return bit_cast<u64>(*this) < bit_cast<u64>(other);
    else return key < other.key || (key == other.key && position < other.position);
  }
};
