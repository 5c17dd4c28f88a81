// What a server does to logits before it samples: a mask of allowed tokens, a logit bias, and repetition, frequency
// and presence penalties. cpu/edits.py is its twin.
#pragma once
#include "sampling/cuda/parameters.cuh"

namespace ks::sampling {

struct Absent {};

// Holds a set of tokens as a bool (`u8`) for each, or as a bit for each in `u32` words.
template <class Word> struct TokenSet {
  const Word* words;
  int width;
  u32 beyond;  // It stands for every word past the end.

  // Starts to load the bits of N tokens.
  template <int N> __device__ __forceinline__ Pack<u32, 2> load(int first) const {
    Pack<u32, 2> loaded = {{beyond, beyond}};
    if constexpr (is_same<Word, u32>) {
      int word = first >> 5;
      const u32* address = words + word;
      bool has_first = word < width, has_second = ((first & 31) > 32 - N) & (word + 1 < width);
      if (has_first) loaded.at[0] = address[0];
      if (has_second) loaded.at[1] = address[1];
    } else if constexpr (is_same<Word, u8>) {
#pragma unroll
      for (int j = 0; j < N; ++j) loaded.at[0] |= u32(first + j < width && words[first + j]) << j;
    }
    return loaded;
  }

  // Returns the loaded bits, with the first token's lowest. The bits past those that were asked for mean nothing.
  __device__ static u32 bits(Pack<u32, 2> loaded, int first) {
    return is_same<Word, u32> ? __funnelshift_r(loaded.at[0], loaded.at[1], first) : loaded.at[0];
  }

  __device__ bool has(int token) const { return !is_same<Word, Absent> && bits(load<1>(token), token) & 1; }
};

// A stage names the types of a call's arrays, or `Absent`. `LISTS` says whether a bias or drafts edit the row.
template <class AllowedWord, class CountType, class PromptWord, bool LISTS> struct Stage {
  using Allowed = AllowedWord;
  using Count = CountType;
  using Prompt = PromptWord;
  static constexpr bool IS_STAGED = true, HAS_LISTS = LISTS, HAS_MASK = !is_same<Allowed, Absent>,
                        HAS_COUNTS = !is_same<Count, Absent>, HAS_PROMPT = !is_same<Prompt, Absent>,
                        CHANGES_VALUES = LISTS || HAS_COUNTS || HAS_PROMPT, EDITS = HAS_MASK || CHANGES_VALUES;
};

// A plain call has no slots or drafts either.
struct NoStage : Stage<Absent, Absent, Absent, false> {
  static constexpr bool IS_STAGED = false;
};

// Holds the edits of one row.
template <class Stage> struct Edits {
  TokenSet<typename Stage::Allowed> allowed;
  TokenSet<typename Stage::Prompt> prompt;
  const typename Stage::Count* counts;
  i64 request;
  int drafts;  // So many of the request's drafts count as output.
  f32 repetition, frequency, presence;

  __device__ __forceinline__ void locate(const StageArguments& stage, const Request& of) {
    request = of.number;
    drafts = of.position;
    counts = stage.counts.row<typename Stage::Count>(of.slot);
    prompt = {stage.prompt.row<typename Stage::Prompt>(of.slot), int(stage.prompt.width), 0};
    allowed = {nullptr, 0, 0};
    if constexpr (Stage::HAS_MASK) {
      bool is_listed = stage.allowed_rows.data;
      i64 set = is_listed ? stage.allowed_rows.integer(of.row) : of.row;
      if (set == -1) allowed.beyond = ~0u;
      if (!is_listed || u64(set) < u64(stage.allowed.rows)) {
        allowed = {stage.allowed.row<typename Stage::Allowed>(set), int(stage.allowed.width), 0};
      }
    }
  }

  // A row whose penalties are all off reads neither counts nor prompt.
  __device__ void set_penalties(const u64* parameters) {
    auto or_zero = [](f32 x) { return x == x ? x : 0.0f; };
    repetition = float_parameter(parameters, REPETITION) > 0.0f ? float_parameter(parameters, REPETITION) : 1.0f;
    frequency = or_zero(float_parameter(parameters, FREQUENCY));
    presence = or_zero(float_parameter(parameters, PRESENCE));
    if (repetition == 1.0f) prompt.width = 0;
    if (repetition == 1.0f && frequency == 0.0f && presence == 0.0f) counts = nullptr, drafts = 0;
  }

  __device__ i64 count(int token) const {
    if constexpr (Stage::HAS_COUNTS) return counts ? i64(counts[token]) : 0;
    return 0;
  }

  __device__ int times_drafted(const Table& chains, int token) const {
    int times = 0;
#pragma unroll 1
    for (int before = 0; before < drafts; ++before) times += chains.integer(request, before) == token;
    return times;
  }

  // A NaN bias is none.
  __device__ __forceinline__ f32 apply(f32 x, f32 bias, i64 count, bool in_prompt) const {
    if (bias == bias) x += bias;
    if (in_prompt || count > 0) x = x > 0.0f ? x / repetition : x * repetition;
    if (count) x -= frequency * f32(count);
    return count > 0 ? x - presence : x;
  }
};

__device__ __forceinline__ f32 no_bias() { return __uint_as_float(0x7fc00000u); }

__device__ __forceinline__ int bias_length(const StageArguments& stage, i64 slot) {
  i64 length = stage.bias_lengths.data ? stage.bias_lengths.integer(slot) : stage.bias_ids.width;
  return int(max(i64(0), min(length, stage.bias_ids.width)));
}

}  // namespace ks::sampling
