#include "infer/kv_pools.h"

#include <fmt/format.h>

#include <numeric>

#include "graph/functions.h"
#include "support/forwarding_device.h"
#include "support/on_every_target.h"

namespace whelp {
namespace {

constexpr int64_t kColumns = 16;

VariableName pool_name(size_t layer, int64_t rows) { return {Role::cache, fmt::format("{} of {}", layer, rows)}; }

/// The second layer has a window, and a pool that does not grow.
Graph pass_with(int64_t rows) {
  Graph graph;
  const Value qkv = graph.input("qkv", {DType::f32, {1, kColumns / 2 * 3}});
  const Value positions = graph.input("positions", {DType::i32, {1}});
  const Value tables = graph.input("tables", {DType::i32, {1, 1}});
  for (size_t layer = 0; layer < 3; ++layer) {
    const int64_t own_rows = layer == 1 ? 64 : rows;
    const Value pool = graph.variable(pool_name(layer, own_rows), {DType::f32, {own_rows, kColumns}});
    cached_attention(layer == 1 ? op::CachedAttention{.window = 5} : op::CachedAttention{}, qkv, positions, tables,
                     pool);
  }
  return graph;
}

class KvPools : public testing::OnEveryTarget {};

TEST_P(KvPools, GrowOnTheDeviceAndKeepTheirRows) {
  constexpr int64_t kBefore = 192;
  constexpr int64_t kAfter = 448;
  testing::ForwardingDevice cutting(device());
  if (cutting.claimed.max_tensor_bytes != DeviceInfo{}.max_tensor_bytes) {
    cutting.claimed.max_tensor_bytes = 128 * kColumns * size_of(DType::f32);
  }
  Runtime runtime(cutting);
  reserve_pools(runtime, pass_with(kBefore));
  HostTensor rows = HostTensor::zeros({DType::f32, {kBefore, kColumns}});
  std::iota(rows.as<float>().begin(), rows.as<float>().end(), 1.0F);
  runtime.write(pool_name(2, kBefore), rows);

  EXPECT_EQ(bytes_to_grow_pools(pass_with(kBefore), pass_with(kBefore)), 0);
  EXPECT_EQ(bytes_to_grow_pools(pass_with(kBefore), pass_with(kAfter)), 2 * kAfter * kColumns * size_of(DType::f32));
  grow_pools(runtime, pass_with(kBefore), pass_with(kAfter));
  std::vector<double> expected = rows.values();
  expected.resize(kAfter * kColumns);
  EXPECT_EQ(runtime.read(pool_name(2, kAfter), {kAfter, kColumns}).values(), expected);
  EXPECT_EQ(runtime.variables().size(), 3);
  EXPECT_TRUE(runtime.variables().contains(pool_name(1, 64)));
}

WHELP_RUN_ON_EVERY_TARGET(KvPools);

}  // namespace
}  // namespace whelp
