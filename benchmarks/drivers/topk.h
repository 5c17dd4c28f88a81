// What the top-k drivers share. Each exports `topk` for scores of type KS_VALUE, which returns 0 or a negated error.
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <exception>

using i64 = int64_t;
using f32 = float;
using bf16 = __nv_bfloat16;

#define TOPK                                                                                               \
  extern "C" i64 topk(KS_VALUE* in, const int* row_ptr, KS_VALUE* values, int* indices, i64 rows, i64 len, \
                      i64 k, i64 variant, char* workspace, size_t bytes, cudaStream_t stream)
#define REPORTED \
  catch (const std::exception& e) { return fprintf(stderr, "  driver: %.300s\n", e.what()), -1; }
