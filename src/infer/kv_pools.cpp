#include "infer/kv_pools.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "graph/functions.h"

namespace whelp {
namespace {

/// Pools are allocated together until they have this many bytes, which is enough for a CPU to use huge pages.
constexpr int64_t kGroupBytes = int64_t{8} << 20;

struct Pool {
  VariableName name;
  TensorType type;
};

/// By window, in the order of the layers. The pools of one window have as many rows, and grow together.
std::map<int32_t, std::vector<Pool>> pools_of(const Graph& pass) {
  std::map<int32_t, std::vector<Pool>> pools;
  std::set<ValueId> seen;  // layers may share one
  for (const Node& node : pass.nodes) {
    const auto* attention = node.op.as<op::CachedAttention>();
    if (attention == nullptr) continue;
    const ValueId pool = node.inputs[op::CachedAttention::kPool];
    if (seen.insert(pool).second) pools[attention->window].push_back({pass.name_of(pool), pass.values[pool].type});
  }
  return pools;
}

/// Calls visit(first, count) for each run of pools that share a buffer.
template <typename Visit>
void for_each_group(std::span<const Pool> pools, Visit visit) {
  for (size_t first = 0, end = 0; first < pools.size(); first = end) {
    for (int64_t bytes = 0; end < pools.size() && bytes < kGroupBytes; ++end) bytes += pools[end].type.bytes();
    visit(first, end - first);
  }
}

/// Calls visit(before, after) for each group of the pools that grow.
template <typename Visit>
void for_each_growing_group(const Graph& smaller, const Graph& larger, Visit visit) {
  const std::map<int32_t, std::vector<Pool>> small_pools = pools_of(smaller);
  for (const auto& [window, pools] : pools_of(larger)) {
    const std::span before(small_pools.at(window));
    const std::span after(pools);
    if (before.front().type == after.front().type) continue;
    for_each_group(
        after, [&](size_t first, size_t count) { visit(before.subspan(first, count), after.subspan(first, count)); });
  }
}

int64_t bytes_of(std::span<const Pool> pools) {
  int64_t bytes = 0;
  for (const Pool& pool : pools) bytes += pool.type.bytes();
  return bytes;
}

void wait_for(const Runtime& runtime, const Pool& pool) {
  std::ignore = runtime.read(pool.name, {1, pool.type.columns()});
}

}  // namespace

void reserve_pools(Runtime& runtime, const Graph& pass) {
  for (const auto& [window, same_window] : pools_of(pass)) {
    const std::span pools(same_window);
    for_each_group(pools, [&](size_t first, size_t count) {
      Graph graph;
      for (const Pool& pool : pools.subspan(first, count)) graph.variable(pool.name, pool.type);
      const Plan plan(runtime.device(), std::move(graph));
      runtime.reserve({&plan, 1});
    });
  }
}

void wait_for_pools(const Runtime& runtime, const Graph& pass) {
  wait_for(runtime, pools_of(pass).begin()->second.front());
}

int64_t bytes_to_grow_pools(const Graph& smaller, const Graph& larger) {
  int64_t added = 0;
  int64_t moved = 0;
  int64_t most = 0;
  for_each_growing_group(smaller, larger, [&](std::span<const Pool> before, std::span<const Pool> after) {
    added += bytes_of(after) - bytes_of(before);
    moved += bytes_of(before);
    // A buffer is freed only with the last of its pools, so some of those that were moved earlier may still be held.
    most = std::max(most, added + std::min(moved, bytes_of(before) + kGroupBytes));
  });
  return most;
}

void grow_pools(Runtime& runtime, const Graph& smaller, const Graph& larger) {
  for_each_growing_group(smaller, larger, [&](std::span<const Pool> before, std::span<const Pool> after) {
    // Each row looks itself up in the smaller pool. Those past its end find zeros.
    std::vector<int32_t> rows(after.front().type.rows());
    std::iota(rows.begin(), rows.end(), 0);
    Graph graph;
    const Value ids = graph.input("rows", {DType::i32, {std::ssize(rows)}});
    for (size_t i = 0; i < after.size(); ++i) {
      const Value copy = embedding(graph.variable(before[i].name, before[i].type), ids);
      graph.store(graph.variable(after[i].name, after[i].type), copy);
    }
    Executable copying = runtime.load(Plan(runtime.device(), std::move(graph)));
    copying.write<int32_t>("rows", rows);
    copying.run();
    wait_for(runtime, after.back());
    for (const Pool& pool : before) runtime.release(pool.name);
  });
}

}  // namespace whelp
