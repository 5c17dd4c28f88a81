// What RAFT's dense and CSR select_k dispatch to: warp sort KS_WARP, or else radix (variant 1: last filter unfused).
#include "topk.h"

#ifdef KS_WARP
#include <raft/matrix/detail/select_warpsort.cuh>
#else
#include <raft/matrix/detail/select_radix.cuh>
#endif
#include <map>
#include <raft/core/resource/cuda_stream.hpp>
#include <raft/core/resource/device_memory_resource.hpp>

static char *next_free, *end_free;

struct Arena {  // Hands out the caller's workspace, so that no allocation is timed.
  void* allocate_sync(size_t n, size_t = 256) {
    char* start = next_free;
    if ((next_free += (n + 255) / 256 * 256) > end_free) throw std::runtime_error("the workspace is too small");
    return start;
  }
  void deallocate_sync(void*, size_t, size_t = 256) noexcept {}
  void* allocate(cuda::stream_ref, size_t n, size_t = 256) { return allocate_sync(n); }
  void deallocate(cuda::stream_ref, void*, size_t, size_t = 256) noexcept {}
  bool operator==(const Arena&) const { return true; }
  friend void get_property(const Arena&, cuda::mr::device_accessible) {}
};

namespace sel = raft::matrix::detail::select;
using Layout = sel::KS_LAYOUT<int>;

TOPK try {
  static std::map<cudaStream_t, raft::resources*> handles;
  auto*& handle = handles[stream];
  if (!handle) {
    handle = new raft::resources;
    raft::resource::set_cuda_stream(*handle, cuda::stream_ref{stream});
    raft::resource::set_workspace_resource(*handle, raft::mr::device_resource{Arena{}}, bytes);
  }
  next_free = workspace, end_free = workspace + bytes;
#ifdef KS_WARP
  sel::warpsort::select_k_impl<KS_VALUE, int, sel::warpsort::KS_WARP, Layout>(
      *handle, in, nullptr, rows, len, k, values, indices, false, row_ptr);
#else
  sel::radix::select_k<KS_VALUE, int, 11, 512, Layout>(
      *handle, in, nullptr, rows, len, k, values, indices, false, variant == 0, row_ptr);
#endif
  return -i64(cudaGetLastError());
} REPORTED
