// DeepSelect as SGLang ships it. KS_TUNING: most k, threads, blocks an SM, scores a round, threshold, TMA depth.
// Variant 1 sorts, which it can do for float32 only.
#ifdef KS_BF16
#include <cuda_kernels/v3/topk_select.cuh>
namespace ds = topk_select_bf16_normal;
#else
#include <cuda_kernels/v3_fp32/topk_select.cuh>
namespace ds = topk_select_fp32;
#endif

#include "topk.h"

template <bool SORTED>
using Config = TopkSelectConfig<KS_VALUE, int, SORTED, false, true, KS_TUNING>;

TOPK try {
  TopkSelectArgs args{};
  args.batch_size = rows, args.vocab_size = len, args.topk = k;
  args.input = in, args.output_value = values, args.output_index = indices;
  args.stride_input_batch = len, args.stride_output_value_batch = args.stride_output_index_batch = k;
  args.sorted_value = variant, args.return_value = true, args.idx_oob_fill_value = -1;
  int shared = 0;
  cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerMultiprocessor, 0);
  args.shared_memory_size_per_sm = shared, args.stream = stream;
#ifndef KS_BF16
  if (variant) ds::run_topk_select_kernel<Config<true>>(args);
#endif
  if (!variant) ds::run_topk_select_kernel<Config<false>>(args);
  return -i64(cudaGetLastError());
} REPORTED
