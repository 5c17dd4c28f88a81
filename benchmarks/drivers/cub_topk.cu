// cub::DeviceBatchedTopK at its best, with k and the length (with KS_CSR, its bound) compiled in. Variant 1 sorts.
#include "topk.h"

#include <cub/device/device_batched_topk.cuh>
#include <cuda/iterator>
#include <cuda/stream>

namespace ex = cuda::execution;

template <class T> struct Strided {
  T* base;
  i64 stride;
  __host__ __device__ T* operator()(i64 row) const { return base + row * stride; }
};
struct Start {
  KS_VALUE* base;
  const int* row_ptr;
  __host__ __device__ KS_VALUE* operator()(i64 row) const { return base + row_ptr[row]; }
};
struct Length {
  const int* row_ptr;
  __host__ __device__ int operator()(i64 row) const { return row_ptr[row + 1] - row_ptr[row]; }
};
template <class F> auto each(F f) { return cuda::make_transform_iterator(cuda::counting_iterator<i64>(0), f); }

TOPK {
  if (k != KS_TOP || len > KS_LEN) return -1;
#ifdef KS_CSR
  auto input = each(Start{in, row_ptr});
  auto sizes = cuda::args::deferred_sequence{each(Length{row_ptr}), cuda::args::bounds<0, KS_LEN>(),
                                             cuda::args::bounds(0, int(len))};
#else
  if (len != KS_LEN) return -1;
  auto input = each(Strided<KS_VALUE>{in, len});
  auto sizes = cuda::args::constant<KS_LEN>{};
#endif
  auto go = [&](auto ordering) -> i64 {
    auto requirements = ex::require(ex::determinism::not_guaranteed, ex::tie_break::unspecified, ordering);
    auto env = cuda::std::execution::env{cuda::stream_ref{stream}, requirements};
    auto call = [&](void* storage, size_t& size) {
      return cub::DeviceBatchedTopK::MaxPairs(
          storage, size, input, each(Strided<KS_VALUE>{values, k}),
          cuda::make_constant_iterator(cuda::counting_iterator<int>(0)), each(Strided<int>{indices, k}), sizes,
          cuda::args::constant<KS_TOP>{}, cuda::args::immediate{rows}, env);
    };
    size_t needed = 0;
    if (i64 error = call(nullptr, needed)) return -error;
    return needed > bytes ? -1 : -i64(call(workspace, needed));
  };
  return variant == 0 ? go(ex::output_ordering::unsorted) : go(ex::output_ordering::sorted);
}
