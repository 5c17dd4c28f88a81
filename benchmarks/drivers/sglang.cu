// SGLang's exact top-k v2. `row_ptr` holds the rows' lengths. Variant 1 gives a row a cluster of 8 blocks.
#include "topk.h"

#include <topk_v2_kernels.cuh>

__global__ void gather_values(const KS_VALUE* in, const int* indices, KS_VALUE* values, i64 len, int k) {
  const i64 start = blockIdx.x * i64(k);
  for (i64 i = start + blockIdx.y * blockDim.x + threadIdx.x; i < start + k; i += blockDim.x * gridDim.y)
    values[i] = in[blockIdx.x * len + indices[i]];
}

TOPK {
  using namespace sglang;
  TopKPagedParams params{};
  params.scores = in, params.seq_lens = row_ptr, params.page_indices = indices;
  params.score_stride = len, params.topk = params.out_cols = k, params.out_stride = k;
  params.batch_size = rows, params.static_cluster_floor = 32768;
  constexpr auto MODE = TopKMode::INDICES;
  constexpr int SHARED = kMaxTopK * sizeof(int);
  if (variant == 1) {
    const auto kernel = topk_small_batch_cluster_kernel<false, MODE, 8, 2>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED);
    kernel<<<dim3(rows, 8), kBlockSize, SHARED, stream>>>(params);
  } else if (len <= kReg2MaxSeqLen) {
    topk_main_kernel<false, 0, MODE><<<rows, kBlockSize, 0, stream>>>(params);
  } else if (len <= kReg4MaxSeqLen) {
    topk_main_kernel<false, 1, MODE><<<rows, kBlockSize, 0, stream>>>(params);
  } else {
    topk_main_kernel<false, 2, MODE><<<rows, kBlockSize, 0, stream>>>(params);
  }
  if (const int threads = k <= 64 ? 64 : 256; values)  // SGLang itself gives only indices.
    gather_values<<<dim3(rows, (k + threads - 1) / threads), threads, 0, stream>>>(in, indices, values, len, k);
  return -i64(cudaGetLastError());
}
