// cub::DeviceMerge behind a C interface. As in CUB, a null `workspace` asks for its size.
#include <cstdint>
#include <cub/device/device_merge.cuh>
#include <cuda/iterator>

using i64 = int64_t;

// Merges the keys alone where `index` is null. Returns the workspace's size, or a negated error.
template <class Key>
static i64 merge(void* workspace, size_t bytes, const Key* a, i64 n, const Key* b, i64 m, Key* keys, int* index,
                 cudaStream_t stream) {
  const cuda::std::less<> less;
  const cuda::counting_iterator<int> in_a(0), in_b(n);
  const cudaError_t error =
      index ? cub::DeviceMerge::MergePairs(workspace, bytes, a, in_a, n, b, in_b, m, keys, index, less, stream)
            : cub::DeviceMerge::MergeKeys(workspace, bytes, a, n, b, m, keys, less, stream);
  return error ? -i64(error) : i64(bytes);
}

#define EXPORT_MERGE(name, Key)                                                                                   \
  extern "C" i64 name(void* workspace, size_t bytes, const Key* a, i64 n, const Key* b, i64 m, Key* keys, int* index, \
                      cudaStream_t stream) {                                                                      \
    return merge(workspace, bytes, a, n, b, m, keys, index, stream);                                              \
  }

EXPORT_MERGE(merge_float32, float)
EXPORT_MERGE(merge_int64, i64)
