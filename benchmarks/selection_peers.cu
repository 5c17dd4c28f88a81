// The plain thread-per-row kernel that top-k is measured against, and CUB's segmented sort.
#include <cub/device/device_segmented_sort.cuh>

using i64 = long long;

__global__ void top_four(const i64* row_ptr, const float* scores, float4* values, longlong2* indices, i64 rows) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  float best[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  int place[4] = {-1, -1, -1, -1};
  const int end = row_ptr[row + 1];
  for (int edge = row_ptr[row]; edge < end; ++edge) {
    const float score = scores[edge];
    if (!(score > best[3])) continue;
    best[3] = score;
    place[3] = edge;
#pragma unroll
    for (int i = 3; i > 0; --i) {
      if (best[i] > best[i - 1]) {
        cuda::std::swap(best[i], best[i - 1]);
        cuda::std::swap(place[i], place[i - 1]);
      }
    }
  }
  values[row] = {best[0], best[1], best[2], best[3]};
  indices[2 * row] = {place[0], place[1]};
  indices[2 * row + 1] = {place[2], place[3]};
}

extern "C" void thread_per_row(const i64* row_ptr, const float* scores, float4* values, longlong2* indices, i64 rows,
                               int threads, cudaStream_t stream) {
  top_four<<<(rows + threads - 1) / threads, threads, 0, stream>>>(row_ptr, scores, values, indices, rows);
}

// With a null workspace it only returns the bytes that it needs.
extern "C" size_t segmented_sort(void* workspace, size_t bytes, const float* scores, float* sorted, const int* edges,
                                 int* sorted_edges, int count, int rows, const int* row_ptr, cudaStream_t stream) {
  cub::DeviceSegmentedSort::StableSortPairsDescending(workspace, bytes, scores, sorted, edges, sorted_edges, count, rows,
                                                      row_ptr, row_ptr + 1, stream);
  return bytes;
}
