// Sorts each row of k <= 2048 winners (values v, indices x), for the peers that leave them unsorted. Not tuned.
#include "topk.h"

#include <cub/block/block_radix_sort.cuh>

__global__ void in_lanes(const KS_VALUE* v, const int* x, KS_VALUE* ov, int* ox, i64 total, int k) {
  const i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x;
  float value = i < total ? float(v[i]) : 0;
  int index = i < total ? x[i] : 0;
  const int lane = threadIdx.x & (k - 1);
  for (int size = 2; size <= k; size *= 2)
    for (int step = size / 2; step; step /= 2) {
      const float other = __shfl_xor_sync(~0u, value, step);
      const int place = __shfl_xor_sync(~0u, index, step);
      const bool greater = !(lane & step) == !(lane & size);
      if (greater ? other > value : other < value) value = other, index = place;
    }
  if (i < total) ov[i] = KS_VALUE(value), ox[i] = index;
}

template <int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS) in_block(const KS_VALUE* v, const int* x, KS_VALUE* ov, int* ox, int k) {
  using Sort = cub::BlockRadixSort<KS_VALUE, THREADS, ITEMS, int>;
  __shared__ typename Sort::TempStorage storage;
  const i64 base = blockIdx.x * i64(k);
  KS_VALUE keys[ITEMS];
  int places[ITEMS];
  for (int j = 0; j < ITEMS; ++j) {
    const int i = j * THREADS + threadIdx.x;
    keys[j] = i < k ? v[base + i] : KS_VALUE(-INFINITY), places[j] = i < k ? x[base + i] : -1;
  }
  Sort(storage).SortDescendingBlockedToStriped(keys, places);
  for (int j = 0; j < ITEMS; ++j)
    if (const int i = j * THREADS + threadIdx.x; i < k) ov[base + i] = keys[j], ox[base + i] = places[j];
}

extern "C" i64 sort(const KS_VALUE* v, const int* x, KS_VALUE* ov, int* ox, i64 rows, i64 k, cudaStream_t stream) {
  if (k <= 32 && !(k & (k - 1))) in_lanes<<<(rows * k + 255) / 256, 256, 0, stream>>>(v, x, ov, ox, rows * k, k);
  else if (k <= 128) in_block<32, 4><<<rows, 32, 0, stream>>>(v, x, ov, ox, k);
  else if (k <= 512) in_block<64, 8><<<rows, 64, 0, stream>>>(v, x, ov, ox, k);
  else if (k <= 2048) in_block<128, 16><<<rows, 128, 0, stream>>>(v, x, ov, ox, k);
  else return -1;
  return -i64(cudaGetLastError());
}
