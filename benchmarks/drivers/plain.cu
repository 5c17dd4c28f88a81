// What needs the CUDA toolkit alone: a thread-per-row top-4, CUB's segmented sort, and a lookup's limit.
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

extern "C" i64 thread_per_row(const i64* row_ptr, const float* scores, float4* values, longlong2* indices, i64 rows,
                              i64 threads, cudaStream_t stream) {
  top_four<<<(rows + threads - 1) / threads, threads, 0, stream>>>(row_ptr, scores, values, indices, rows);
  return -i64(cudaGetLastError());
}

// With a null workspace it only returns the bytes that it needs.
extern "C" i64 segmented_sort(void* workspace, size_t bytes, const float* scores, float* sorted, const int* edges,
                              int* sorted_edges, i64 count, i64 rows, const int* row_ptr, cudaStream_t stream) {
  const i64 error = cub::DeviceSegmentedSort::StableSortPairsDescending(
      workspace, bytes, scores, sorted, edges, sorted_edges, count, rows, row_ptr, row_ptr + 1, stream);
  return error ? -error : i64(bytes);
}

// The least that a lookup can do: one read of a random 32-byte sector, and one result written.
__global__ void read_sectors(const uint4* table, uint64_t sectors, int* out, i64 n) {
  const i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x;
  if (i >= n) return;
  uint64_t bits = i * 0x2545F4914F6CDD1Dull;
  bits = (bits ^ bits >> 32) * 0x5851F42D4C957F2Dull;
  const uint4* sector = table + 2 * __umul64hi(bits, sectors);
  const uint4 low = sector[0], high = sector[1];
  out[i] = low.x ^ low.y ^ low.z ^ low.w ^ high.x ^ high.y ^ high.z ^ high.w;
}

extern "C" i64 random_reads(const uint4* table, i64 table_bytes, int* out, i64 n, cudaStream_t stream) {
  read_sectors<<<(n + 255) / 256, 256, 0, stream>>>(table, table_bytes / 32, out, n);
  return -i64(cudaGetLastError());
}
