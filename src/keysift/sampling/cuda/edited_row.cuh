// A row that applies its edits as it is read, so that no edited copy is ever written. Few tokens have a bias or a
// penalty, so a vector's loads only tell which may, and those few take a slow path.
#pragma once
#include "sampling/cuda/edits.cuh"
#include "sampling/cuda/row.cuh"
#include "sampling/tuning.py.cuh"

namespace ks::sampling {

struct BiasEntry {
  int token, next;
  f32 value;
};
static_assert(sizeof(BiasEntry) == BIAS_ENTRY_BYTES);

// Holds a row's edits in shared memory. The biases form a hash table with separate chaining, and a Bloom filter with
// one hash function, `marks`, holds their tokens and the drafts. Nothing changes after `fill`.
template <class Stage> struct alignas(16) EditStorage {
  u32 marks[MARK_WORDS];
  int heads[BIAS_BUCKETS];
  BiasEntry entries[SHARED_BIASES];
  BiasEntry* spilled;
  Table drafts;
  Edits<Stage> edits;

  __device__ void clear() {
    static_assert(MARK_WORDS == THREADS && BIAS_BUCKETS == THREADS);
    if constexpr (Stage::HAS_LISTS) marks[threadIdx.x] = 0, heads[threadIdx.x] = -1;
  }

  // The whole block calls it, with a barrier since `clear`. It publishes the parameters too, and ends with a barrier.
  __device__ __forceinline__ void fill(
      const SampleArguments& call, const Request& request, const ParameterReader& reader, u64* parameters) {
    const StageArguments& given = call.stage;
    i64 block = i64(blockIdx.y) * gridDim.x + blockIdx.x;
    BiasEntry* own = static_cast<BiasEntry*>(given.spilled_biases) + block * (given.bias_ids.width - SHARED_BIASES);
    if (threadIdx.x == THREADS - 1) spilled = own, drafts = given.drafts, edits.locate(given, request);
    if constexpr (Stage::HAS_LISTS) {
      int length = bias_length(given, request.slot);
#pragma unroll 1
      for (int at = threadIdx.x; at < given.bias_ids.width; at += THREADS) {
        f32 value = given.bias_values.row<f32>(request.slot)[at];
        i64 token = given.bias_ids.integer(request.slot, at);
        if (at >= length) break;
        if (u64(token) >= call.vocab) continue;
        mark(int(token));
        BiasEntry entry = {int(token), atomicExch(heads + bucket_of(int(token)), at), value};
        *(at < SHARED_BIASES ? entries + at : own + (at - SHARED_BIASES)) = entry;
      }
#pragma unroll 1
      for (int at = threadIdx.x; at < request.position; at += THREADS) {
        mark(int(given.drafts.integer(request.number, at)));
      }
    }
    reader.publish(parameters);
    __syncthreads();
    if (threadIdx.x == 0) edits.set_penalties(parameters);
    __syncthreads();
  }

  // Returns a bit for each of the tokens from `first` on, which is set if the token may be in a list.
  __device__ u32 marked(int first) const {
    if constexpr (!Stage::HAS_LISTS) return 0;
    u32 word = u32(first) / 32;
    return __funnelshift_r(marks[word % MARK_WORDS], marks[(word + 1) % MARK_WORDS], first);
  }

  // This is the slow path. It is a call, since it has many uses, and its loads find what the caller left in the cache.
  __device__ __noinline__ f32 edit(f32 x, int token) const {
    i64 count = edits.count(token);
    bool in_prompt = edits.prompt.has(token);
    f32 bias = no_bias();
    if (marked(token) & 1) {
      count += edits.times_drafted(drafts, token);
      u32 earliest = ~0u;
#pragma unroll 1
      for (int at = heads[bucket_of(token)]; at >= 0;) {
        BiasEntry entry = *(at < SHARED_BIASES ? entries + at : spilled + (at - SHARED_BIASES));
        if (entry.token == token && u32(at) < earliest) earliest = at, bias = entry.value;
        at = entry.next;
      }
    }
    return edits.apply(x, bias, count, in_prompt);
  }

 private:
  __device__ static u32 bucket_of(int token) { return __umulhi(u32(token) * 0x9e3779b9u, BIAS_BUCKETS); }
  __device__ void mark(int token) { atomicOr(marks + u32(token) / 32 % MARK_WORDS, 1u << u32(token) % 32); }
};

template <class T, class Stage> struct EditedRow : Row<T> {
  using Row<T>::WIDTH;
  using Counts = Pack<Conditional<Stage::HAS_COUNTS, typename Stage::Count, u8>, WIDTH>;
  static constexpr int LOADS = Stage::HAS_COUNTS ? COUNTED_LOADS : 4;
  static constexpr int ZERO_BITS = Stage::CHANGES_VALUES ? 0 : Row<T>::ZERO_BITS;
  static_assert(sizeof(EditStorage<Stage>) <= EDIT_STORAGE_BYTES, "planner.py counts on this");

  struct Vector {
    uint4 bits;
    Counts counts;
    Pack<u32, 2> allowed, prompt;
  };

  const EditStorage<Stage>& storage;

  __device__ EditedRow(const T* tokens, int length, const EditStorage<Stage>& storage)
      : Row<T>(tokens, length), storage(storage) {}

  __device__ __forceinline__ f32 token(int index) const {
    const Edits<Stage>& edits = storage.edits;
    f32 x = Row<T>::token(index);
    bool may_change = (edits.count(index) != 0) | edits.prompt.has(index) | (storage.marked(index) & 1);
    if (Stage::HAS_MASK && !edits.allowed.has(index)) return -infinity();
    return may_change ? storage.edit(x, index) : x;
  }

  __device__ __forceinline__ Vector vector(int number) const {
    const Edits<Stage>& edits = storage.edits;
    int first = this->first_index(min(number, this->vectors - 1));
    Vector loaded = {Row<T>::vector(number)};
    if constexpr (Stage::HAS_MASK) loaded.allowed = edits.allowed.template load<WIDTH>(first);
    if constexpr (Stage::HAS_PROMPT) loaded.prompt = edits.prompt.template load<WIDTH>(first);
    if constexpr (Stage::HAS_COUNTS) {
      const auto* counts = edits.counts;
      if (counts && reinterpret_cast<u64>(counts + first) % alignof(Counts) == 0) {
        loaded.counts = *reinterpret_cast<const Counts*>(counts + first);
      } else if (counts) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) loaded.counts.at[j] = counts[first + j];
      }
    }
    return loaded;
  }

  __device__ __forceinline__ ComputedTokens<WIDTH> decode(const Vector& loaded, int number) const {
    int first = this->first_index(number);
    auto values = StoredTokens<T>{loaded.bits}.values();
    u32 allowed = (1u << WIDTH) - 1;
    if constexpr (Stage::HAS_MASK) {
      u32 all = allowed;
      allowed &= TokenSet<typename Stage::Allowed>::bits(loaded.allowed, first);
      if (allowed != all) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) values.at[j] = allowed >> j & 1 ? values.at[j] : -infinity();
      }
    }
    if constexpr (Stage::CHANGES_VALUES) {
      u32 pending = TokenSet<typename Stage::Prompt>::bits(loaded.prompt, first) | storage.marked(first);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) pending |= loaded.counts.at[j] ? 1u << j : 0;
#pragma unroll 1
      for (pending &= allowed; pending;) {
        int next = 31 - __clz(pending);
        pending ^= 1u << next;
        f32 edited = storage.edit(element(values, next), first + next);
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) values.at[j] = j == next ? edited : values.at[j];
      }
    }
    return {values};
  }
};

template <class Stage> constexpr int BLOCKS_FOR = Stage::HAS_COUNTS ? ROOMY_BLOCKS : BLOCKS_PER_MULTIPROCESSOR;
template <class T, class Stage> using RowOf = Conditional<Stage::EDITS, EditedRow<T, Stage>, Row<T>>;

// The storage need not be filled yet.
template <class T, class Stage>
__device__ __forceinline__ RowOf<T, Stage> row_of(
    const SampleArguments& call, const Request& request, const EditStorage<Stage>& storage) {
  if constexpr (Stage::EDITS) return {call.row<T>(request.row), int(call.vocab), storage};
  else return {call.row<T>(request.row), int(call.vocab)};
}

}  // namespace ks::sampling
