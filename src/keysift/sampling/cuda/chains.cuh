// The last step of speculative sampling: a thread follows each request's drafts as far as they were accepted.
#pragma once
#include "cuda/include/sync.cuh"
#include "sampling/cuda/parameters.cuh"

namespace ks::sampling {

struct ChainArguments {
  KS_FIELDS(sampling, ChainArguments)
};

// A position past the end of its chain has no token, so the chain stops there by itself.
__global__ void follow_chains(const __grid_constant__ ChainArguments call) {
  i64 request = thread_in_grid(), positions = call.drafts.width + 1, length = 0;
  pdl_wait();
  if (request >= call.drafts.rows) return;
#pragma unroll 4
  for (i64 position = 0, goes_on = true; position < positions; ++position) {
    Outcome outcome = call.outcomes[request * positions + position];
    i64 draft = position + 1 < positions ? call.drafts.integer(request, position) : -1;
    int token = goes_on ? outcome.token : -1;
    store_index(call.tokens, call.token_bytes, request * positions + position, token);
    length += token >= 0;
    goes_on = token >= 0 && token == draft && !outcome.replaces_draft;
  }
  store_index(call.lengths, call.token_bytes, request, length);
}

}  // namespace ks::sampling
