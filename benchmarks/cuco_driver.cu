// cuCollections' static_map (int64 keys, int32 values) in several settings, behind a C interface.
// Every call but `map_create` and `map_destroy` only queues work on the given stream.
#include <cuco/static_map.cuh>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cstdint>

using Pair = cuco::pair<int64_t, int32_t>;

struct PairAt {
  const int64_t* keys;
  const int32_t* values;
  __host__ __device__ Pair operator()(int64_t i) const { return {keys[i], values[i]}; }
};

struct Map {
  virtual ~Map() = default;
  virtual void clear(cudaStream_t stream) = 0;
  virtual void assign(PairAt pairs, int64_t n, cudaStream_t stream) = 0;
  virtual void find(const int64_t* keys, int32_t* values, int64_t n, cudaStream_t stream) = 0;
};

namespace {

template <class Probing, int BUCKET>
struct StaticMap final : Map {
  cuco::static_map<int64_t, int32_t, cuco::extent<size_t>, cuda::thread_scope_device,
                   cuda::std::equal_to<int64_t>, Probing, cuco::cuda_allocator<Pair>,
                   cuco::storage<BUCKET>>
      map;

  explicit StaticMap(size_t slots)
      : map(slots, cuco::empty_key<int64_t>{-1}, cuco::empty_value<int32_t>{-1}) {}

  void clear(cudaStream_t stream) override { map.clear_async(stream); }

  void assign(PairAt pairs, int64_t n, cudaStream_t stream) override {
    auto first = thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0), pairs);
    map.insert_or_assign_async(first, first + n, stream);
  }

  void find(const int64_t* keys, int32_t* values, int64_t n, cudaStream_t stream) override {
    map.find_async(keys, keys + n, values, stream);
  }
};

using Mix = cuco::murmurhash3_fmix_64<int64_t>;

template <class Probing, int BUCKET>
Map* create(size_t slots) {
  return new StaticMap<Probing, BUCKET>(slots);
}

const struct {
  const char* name;
  Map* (*create)(size_t slots);
} SETTINGS[] = {
    {"default", create<cuco::linear_probing<4, cuco::default_hash_function<int64_t>>, 1>},
    {"linear, 1 thread, 1 slot", create<cuco::linear_probing<1, Mix>, 1>},
    {"linear, 1 thread, 2 slots", create<cuco::linear_probing<1, Mix>, 2>},
    {"linear, 2 threads, 1 slot", create<cuco::linear_probing<2, Mix>, 1>},
    {"linear, 4 threads, 1 slot", create<cuco::linear_probing<4, Mix>, 1>},
    {"double hashing, 1 thread, 2 slots", create<cuco::double_hashing<1, Mix>, 2>},
};

// The least that a lookup can do: one read of a random 32-byte sector, and one result written.
__global__ void read_sectors(const uint4* table, uint64_t sectors, int32_t* out, int64_t n) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i >= n) return;
  const uint4* sector = table + 2 * __umul64hi(Mix{}(i), sectors);
  const uint4 low = sector[0], high = sector[1];
  out[i] = low.x ^ low.y ^ low.z ^ low.w ^ high.x ^ high.y ^ high.z ^ high.w;
}

}  // namespace

extern "C" {

int setting_count() { return sizeof(SETTINGS) / sizeof(SETTINGS[0]); }

const char* setting_name(int setting) { return SETTINGS[setting].name; }

// Null where the table cannot be allocated.
Map* map_create(int setting, int64_t table_bytes) {
  try {
    return SETTINGS[setting].create(table_bytes / sizeof(Pair));
  } catch (const std::exception&) {
    return nullptr;
  }
}

void map_destroy(Map* map) { delete map; }

void map_clear(Map* map, cudaStream_t stream) { map->clear(stream); }

void map_assign(Map* map, const int64_t* keys, const int32_t* values, int64_t n, cudaStream_t stream) {
  map->assign({keys, values}, n, stream);
}

void map_find(Map* map, const int64_t* keys, int32_t* values, int64_t n, cudaStream_t stream) {
  map->find(keys, values, n, stream);
}

void random_reads(const uint4* table, int64_t table_bytes, int32_t* out, int64_t n, cudaStream_t stream) {
  read_sectors<<<(n + 255) / 256, 256, 0, stream>>>(table, table_bytes / 32, out, n);
}

}  // extern "C"
