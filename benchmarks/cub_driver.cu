// cub::DeviceMerge behind a C interface. As in CUB, a null `workspace` asks for its size.
#include <cub/device/device_merge.cuh>

#include <cstdint>

namespace {

// Merges the keys alone where `values` is null. Returns the workspace's size, or -1 on an error.
template <class Key>
int64_t merge(void* workspace, size_t bytes, const Key* a, const int32_t* a_values, int64_t n, const Key* b,
              const int32_t* b_values, int64_t m, Key* keys, int32_t* values, cudaStream_t stream) {
  const cuda::std::less<> less;
  const cudaError_t error =
      values ? cub::DeviceMerge::MergePairs(workspace, bytes, a, a_values, n, b, b_values, m, keys, values,
                                            less, stream)
             : cub::DeviceMerge::MergeKeys(workspace, bytes, a, n, b, m, keys, less, stream);
  return error == cudaSuccess ? int64_t(bytes) : -1;
}

}  // namespace

#define EXPORT_MERGE(name, Key)                                                                            \
  extern "C" int64_t name(void* workspace, size_t bytes, const Key* a, const int32_t* a_values, int64_t n, \
                          const Key* b, const int32_t* b_values, int64_t m, Key* keys, int32_t* values,    \
                          cudaStream_t stream) {                                                           \
    return merge(workspace, bytes, a, a_values, n, b, b_values, m, keys, values, stream);                  \
  }

EXPORT_MERGE(merge_float32, float)
EXPORT_MERGE(merge_int64, int64_t)
