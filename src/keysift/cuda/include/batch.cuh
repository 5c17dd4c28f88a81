// Batched launches: one grid serves many elements, each in its own plane of blocks. batching.py plans them.
#pragma once
#include "cuda/batching.py.cuh"
#include "cuda/include/base.cuh"

namespace ks {

template <class Arguments> Arguments argument_of(void (*)(Arguments));

template <class Arguments, int ADDRESSES> struct ElementArguments {
  Arguments first;
  i64 strides[ADDRESSES];
};

// Runs a kernel, which headers.py has made an inlined function, for element blockIdx.z. The words MOVING of its
// argument are addresses that differ from element to element. Kernels never read the third axis, so a plane is their
// whole grid, and planes write to no memory in common.
template <auto KERNEL, int THREADS, int BLOCKS_PER_SM, int... MOVING>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    for_each_element(const ElementArguments<decltype(argument_of(KERNEL)), sizeof...(MOVING)> batch) {
  auto arguments = batch.first;
  int next = 0;
  auto advance = [&](int word) {
    u8 *field = reinterpret_cast<u8*>(&arguments) + 8 * word, *address;
    memcpy(&address, field, 8);
    address += blockIdx.z * batch.strides[next++];
    memcpy(field, &address, 8);
  };
  (advance(MOVING), ...);
  KERNEL(arguments);
}

struct StridedCopy {
  KS_FIELDS(cuda, StridedCopy)

  template <class Unit> __device__ __forceinline__ void run(Unit filling) const {
    const i64 units = nbytes / sizeof(Unit);
    for (i64 i = thread_in_grid(); i < units * elements; i += threads_in_grid()) {
      const i64 element = i / units, unit = i - element * units;
      reinterpret_cast<Unit*>(target + element * target_stride)[unit] =
          source ? reinterpret_cast<const Unit*>(source + element * source_stride)[unit] : filling;
    }
  }
};

// Copies or fills the same bytes of each element, in the widest units that their alignment allows.
__global__ void strided_copy(const StridedCopy copy) {
  const u64 bits = u64(copy.target) | u64(copy.source) | copy.target_stride | copy.source_stride | copy.nbytes;
  const u32 word = 0x01010101u * u32(copy.byte);
  if (bits % 16 == 0) copy.run(make_uint4(word, word, word, word));
  else if (bits % 4 == 0) copy.run(word);
  else copy.run(u8(word));
}

}  // namespace ks
