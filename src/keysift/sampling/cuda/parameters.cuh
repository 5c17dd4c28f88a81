// The sampling kernels' argument, and how a row finds its request and reads its parameters.
#pragma once
#include "cuda/include/philox.cuh"
#include "sampling/cuda/arguments.py.cuh"
#include "sampling/cuda/weights.cuh"
#include "sampling/options.py.cuh"

namespace ks::sampling {

struct Table {
  KS_FIELDS(sampling, Table)

  template <class T> __device__ const T* row(i64 number) const { return static_cast<const T*>(data) + number * stride; }
  __device__ i64 integer(i64 number, i64 column = 0) const {
    if (is_wide) return row<i64>(number)[column];
    i32 narrow = row<i32>(number)[column];
    return is_unsigned ? i64(u32(narrow)) : narrow;
  }
};

struct StageArguments {
  KS_FIELDS(sampling, StageArguments)
};

struct Outcome {
  Kept kept;  // Its mass is zero if the row has no weight. Else it is valid for `FILTERED_LOGPROBS` only.
  f32 top, temperature;
  int token;  // It is -1 if the row has no weight.
  bool replaces_draft;
};
static_assert(sizeof(Outcome) == OUTCOME_BYTES);

__device__ __forceinline__ void store_index(void* array, i64 bytes, i64 at, i64 index) {
  if (bytes == 8) static_cast<i64*>(array)[at] = index;
  else static_cast<i32*>(array)[at] = i32(index);
}

// Few calls divide, and the others should not have to fetch the instructions.
__device__ __noinline__ inline i64 quotient(u64 dividend, u64 divisor) { return dividend / divisor; }

struct SampleArguments {
  KS_FIELDS(sampling, SampleArguments)

  template <class T> __device__ const T* row(i64 number) const {
    i64 start = number * stride;
    if (inner) start += quotient(number, inner) * (outer_stride - inner * stride);
    return static_cast<const T*>(values) + start;
  }

  // Writes what a job returns of a row that has no weight. So many threads call it, each with its own `rank`.
  template <class Scale, int JOB, bool IS_STAGED> __device__ void set_nothing(i64 number, int rank, int threads) const {
    if constexpr (JOB == FILTER) {
#pragma unroll 1
      for (int at = rank; at < vocab; at += threads) floats[number * vocab + at] = Scale::dropped();
    } else if (rank == 0) {
      if (!IS_STAGED || tokens) store_index(tokens, token_bytes, number, default_token);
      if (JOB != TOKENS && (!IS_STAGED || floats)) floats[number] = -infinity();
      if (IS_STAGED && stage.outcomes) stage.outcomes[number] = {{}, 0.0f, 1.0f, -1, false};
    }
  }

  // `kept.mass` is that of the whole row for `RAW_LOGPROBS`.
  template <int JOB, bool IS_STAGED, class Scale>
  __device__ void set_token(i64 number, SortKey token, const Scale& scale, Kept kept) const {
    if (!IS_STAGED || tokens) store_index(tokens, token_bytes, number, index_of(token));
    if constexpr (JOB != TOKENS) {
      Scale of_kind(scale.top, JOB == RAW_LOGPROBS ? 1.0f : scale.temperature);
      if (!IS_STAGED || floats) floats[number] = of_kind.log_probability(value_of(token), kept.mass);
    }
    if constexpr (IS_STAGED) {
      if (stage.outcomes) stage.outcomes[number] = {kept, scale.top, scale.temperature, index_of(token), false};
    }
  }
};

// Says where one draw finds its inputs. Only a request with drafts has more than one position.
struct Request {
  i64 number, slot, row;
  int position = 0;
  bool exists = true;      // If it is false, `slot` and `row` are not to be used.
  bool has_next = false;   // The request owns a row for the next position too.

  __device__ explicit Request(i64 draw) : number(draw), slot(draw), row(draw) {}

  // Reads the slot, the row's number and the earlier drafts, none of which is trusted.
  __device__ __forceinline__ void locate(const SampleArguments& call) {
    const StageArguments& stage = call.stage;
    if (stage.positions > 1) {
      slot = number = quotient(row, stage.positions);
      position = int(row - number * stage.positions);
      has_next = position + 1 < stage.positions;
    }
    if (stage.slots.data) slot = stage.slots.integer(number);
    if (stage.row_ptr.data) {
      i64 start = stage.row_ptr.integer(number), end = min(stage.row_ptr.integer(number + 1), stage.logit_rows);
      i64 owned = start >= 0 && start < end ? end - start : 0;
      exists = position < owned;
      has_next &= position + 1 < owned;
      row = exists ? start + position : 0;
    }
#pragma unroll 4
    for (int before = 0; before < position; ++before) exists &= u64(stage.drafts.integer(number, before)) < call.vocab;
    exists &= u64(slot) < u64(stage.slot_count);
  }
};

// Reads one of a request's parameters. The load may be in flight while the row is first read.
struct ParameterReader {
  const u32* address = nullptr;
  u32 low = 0, high = 0;
  int which;
  bool is_wide = false, is_unsigned = false;

  __device__ ParameterReader(const SampleArguments& call, const Request& request, int which) : which(which) {
    if (which >= PARAMETERS) return;
    is_wide = u32(call.is_wide) >> which & 1;
    is_unsigned = u32(call.is_unsigned) >> which & 1;
    low = u32(call.scalars[which]);
    high = u32(call.scalars[which] >> 32);
    i64 entry = which == OFFSET ? request.number : request.slot;
    address = call.arrays[which] + (u32(call.is_per_row) >> which & 1 ? entry << is_wide : 0);
  }

  __device__ void load() {
    if (address) low = address[0], high = address[is_wide];
  }

  // Stores an integer as 64 bits, and a float as 32.
  __device__ void publish(u64* parameters) const {
    if (which >= PARAMETERS) return;
    u64 word = u64(is_wide ? high : is_unsigned ? 0 : i32(low) >> 31) << 32 | low;
    static_assert(TOP_K < TOP_P && SEED < TOP_P && OFFSET < TOP_P && TOP_P == 3, "the floats come last");
    parameters[which] = is_wide && which >= TOP_P ? __float_as_uint(f32(bit_cast<f64>(word))) : word;
  }
};

// One thread reads each of the parameters that has a bit in WANTED.
template <int WANTED>
__device__ __forceinline__ void read_parameters(const SampleArguments& call, const Request& request, u64* parameters) {
#pragma unroll
  for (int which = 0; which < PARAMETERS; ++which) {
    if (!(WANTED >> which & 1)) continue;
    ParameterReader reader(call, request, which);
    reader.load();
    reader.publish(parameters);
  }
}

__device__ __forceinline__ f32 float_parameter(const u64* parameters, int which) {
  return __uint_as_float(u32(parameters[which]));
}

__device__ __forceinline__ u64 random_word(
    const SampleArguments& call, const Request& request, const u64* parameters, u32 attempt) {
  u32 stream = call.period == 1 ? 0 : u32(request.number);
  if (call.period > 1) {  // A division is a call, around which the rejection loop would spill its registers.
    u64 rest = request.number - __umul64hi(request.number, call.reciprocal) * call.period;
    stream = rest < call.period ? rest : rest - call.period;
  }
  return philox(parameters[SEED], parameters[OFFSET] + request.position, stream, attempt);
}

// A row's filters are 0, 1, 1 and 0 when they are off. Every way to keep the best token alone becomes a top-k of 1.
struct Filters {
  int top_k;
  f32 top_p, temperature, min_p;

  __device__ Filters(const u64* parameters, int vocab) {
    top_k = parameters[TOP_K] < u64(vocab) ? int(parameters[TOP_K]) : 0;
    top_p = fminf(float_parameter(parameters, TOP_P), 1.0f);
    temperature = float_parameter(parameters, TEMPERATURE);
    min_p = fmaxf(float_parameter(parameters, MIN_P), 0.0f);
    if (top_p <= 0.0f || temperature <= 0.0f || min_p > 1.0f) top_k = 1, top_p = 1.0f, min_p = 0.0f;
    if (!(temperature > 0.0f)) temperature = 1.0f;
  }

  // Returns min-p's threshold.
  template <class Scale> __device__ SortKey least(const Scale& scale) const {
    return min_p > 0.0f ? max(scale.all(), scale.at_least(min_p)) : scale.all();
  }
};

}  // namespace ks::sampling
