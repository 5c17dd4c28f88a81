// cuCollections' static_map from KS_KEY to KS_VALUE, in the settings that cuco.py names. The keys -1 and -2 and the
// value -1 are reserved. Every call but `map_create` and `map_destroy` only queues work on the stream.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cstdint>
#include <cub/device/device_scan.cuh>
#include <cuco/static_map.cuh>

using i64 = int64_t;
using Key = KS_KEY;
using Value = KS_VALUE;
using Pair = cuco::pair<Key, Value>;
using Mix = std::conditional_t<sizeof(Key) == 8, cuco::murmurhash3_fmix_64<Key>, cuco::murmurhash3_fmix_32<Key>>;

struct WithValue {
  const Key* keys;
  const Value* values;
  __host__ __device__ Pair operator()(i64 i) const { return {keys[i], values[i]}; }
};

struct WithPosition {
  const Key* keys;
  __host__ __device__ Pair operator()(i64 i) const { return {keys[i], Value(i)}; }
};

struct Map {
  virtual ~Map() = default;
  virtual void clear(cudaStream_t stream) = 0;
  virtual void insert(WithValue pairs, i64 n, bool overwrite, cudaStream_t stream) = 0;
  virtual void claim(const Key* keys, Value* owners, bool* won, i64 n, cudaStream_t stream) = 0;
  virtual void find(const Key* keys, Value* values, i64 n, cudaStream_t stream) = 0;
  virtual void erase(const Key* keys, i64 n, cudaStream_t stream) = 0;
};

namespace {

template <class F>
auto each(F f) {
  return thrust::make_transform_iterator(thrust::counting_iterator<i64>(0), f);
}

template <class Probing, int BUCKET>
struct StaticMap final : Map {
  cuco::static_map<Key, Value, cuco::extent<size_t>, cuda::thread_scope_device, cuda::std::equal_to<Key>, Probing,
                   cuco::cuda_allocator<Pair>, cuco::storage<BUCKET>>
      map;

  StaticMap(size_t slots, cudaStream_t stream)
      : map(slots, cuco::empty_key<Key>{-1}, cuco::empty_value<Value>{-1}, cuco::erased_key<Key>{-2}, {}, {}, {}, {},
            {}, stream) {}

  void clear(cudaStream_t stream) override { map.clear_async(stream); }

  void insert(WithValue pairs, i64 n, bool overwrite, cudaStream_t stream) override {
    if (overwrite) map.insert_or_assign_async(each(pairs), each(pairs) + n, stream);
    else map.insert_async(each(pairs), each(pairs) + n, stream);
  }

  void claim(const Key* keys, Value* owners, bool* won, i64 n, cudaStream_t stream) override {
    if constexpr (sizeof(Value) == 4)
      map.insert_and_find_async(each(WithPosition{keys}), each(WithPosition{keys}) + n, owners, won, stream);
  }

  void find(const Key* keys, Value* values, i64 n, cudaStream_t stream) override {
    map.find_async(keys, keys + n, values, stream);
  }

  void erase(const Key* keys, i64 n, cudaStream_t stream) override { map.erase_async(keys, keys + n, stream); }
};

Map* create(i64 setting, size_t slots, cudaStream_t stream) {
  switch (setting) {
    case 0: return new StaticMap<cuco::linear_probing<4, cuco::default_hash_function<Key>>, 1>(slots, stream);
    case 1: return new StaticMap<cuco::linear_probing<1, Mix>, 1>(slots, stream);
    case 2: return new StaticMap<cuco::linear_probing<1, Mix>, 2>(slots, stream);
    case 3: return new StaticMap<cuco::linear_probing<2, Mix>, 1>(slots, stream);
    case 4: return new StaticMap<cuco::linear_probing<4, Mix>, 1>(slots, stream);
    default: return new StaticMap<cuco::double_hashing<1, Mix>, 2>(slots, stream);
  }
}

__global__ void gather_ids(const Value* owners, const int* ranks, i64* ids, i64 n) {
  const i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x;
  if (i < n) ids[i] = ranks[owners[i]];
}

i64 status() { return -i64(cudaGetLastError()); }

}  // namespace

extern "C" {

// Returns the map's address, or 0 if there is no memory for it.
i64 map_create(i64 setting, i64 slots, cudaStream_t stream) try {
  return reinterpret_cast<i64>(create(setting, slots, stream));
} catch (const std::exception&) {
  return cudaGetLastError(), 0;
}

i64 map_destroy(Map* map, cudaStream_t) { return delete map, status(); }

i64 map_clear(Map* map, cudaStream_t stream) { return map->clear(stream), status(); }

i64 map_insert(Map* map, const Key* keys, const Value* values, i64 n, i64 overwrite, cudaStream_t stream) {
  return map->insert({keys, values}, n, overwrite, stream), status();
}

i64 map_find(Map* map, const Key* keys, Value* values, i64 n, cudaStream_t stream) {
  return map->find(keys, values, n, stream), status();
}

i64 map_erase(Map* map, const Key* keys, i64 n, cudaStream_t stream) { return map->erase(keys, n, stream), status(); }

// One of each key's entries claims its slot, a scan numbers those that did, and every entry takes its owner's number.
i64 map_number(Map* map, const Key* keys, Value* owners, bool* won, int* ranks, i64* ids, i64 n, void* workspace,
               size_t bytes, cudaStream_t stream) {
  map->claim(keys, owners, won, n, stream);
  if (i64 error = cub::DeviceScan::ExclusiveScan(workspace, bytes, won, ranks, cuda::std::plus<int>{}, 0, int(n), stream))
    return -error;
  gather_ids<<<(n + 255) / 256, 256, 0, stream>>>(owners, ranks, ids, n);
  return status();
}

}  // extern "C"
