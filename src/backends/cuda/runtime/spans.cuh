#pragma once

#include <algorithm>
#include <span>

#include "backends/cuda/runtime/vectors.cuh"

// One launch for many tensors: they are cut into short spans, and each block looks its own up in a table.

namespace whelp::cuda {

constexpr int kSpanThreads = 256;
constexpr int kSpanVector = 4;
constexpr int64_t kSpanElements = 8192;

/// How many elements a span has, and how many of the first move as vectors.
struct Extent {
  int count;
  int vectorized;
};

/// Calls add(first element, extent) for each span of the elements from `offset` on. Only aligned ones move as vectors.
template <typename Add>
void cut_into_spans(int64_t offset, int64_t elements, bool aligned, Add add) {
  for (int64_t done = 0; done < elements; done += kSpanElements) {
    const auto count = static_cast<int>(std::min(kSpanElements, elements - done));
    add(offset + done, Extent{count, aligned ? count / kSpanVector * kSpanVector : 0});
  }
}

/// Calls visit(length, index) over a span: by vectors, then over what is left.
template <typename Visitor>
__device__ void for_each_element(Extent extent, Visitor visit) {
#pragma unroll 4
  for (int at = threadIdx.x * kSpanVector; at < extent.vectorized; at += kSpanThreads * kSpanVector) {
    visit(std::integral_constant<int, kSpanVector>{}, at);
  }
#pragma unroll 1
  for (int at = extent.vectorized + threadIdx.x; at < extent.count; at += kSpanThreads) {
    visit(std::integral_constant<int, 1>{}, at);
  }
}

/// A copy on the device.
template <typename Row>
std::shared_ptr<const Row> upload(const Context& context, const std::vector<Row>& rows) {
  const size_t bytes = std::span(rows).size_bytes();
  const std::shared_ptr<std::byte> table = allocate_device(static_cast<int64_t>(bytes));
  check(cudaMemcpyAsync(table.get(), std::as_bytes(std::span(rows)).data(), bytes, cudaMemcpyHostToDevice,
                        context.stream),
        "copying a table");
  check(cudaStreamSynchronize(context.stream), "copying a table");
  return {table, reinterpret_cast<const Row*>(table.get())};
}

/// A launch whose first argument is a table, which it owns.
template <typename Row, typename... Parameters, typename... Arguments>
Launch with_table(const Context& context, void (*kernel)(const Row*, Parameters...), const Geometry& geometry,
                  const std::vector<Row>& rows, Arguments... arguments) {
  const std::shared_ptr<const Row> table = upload(context, rows);
  const Launch launch = launcher(kernel, geometry, table.get(), arguments...);
  return [table, launch](cudaStream_t stream) { launch(stream); };
}

/// With a block for each row. It is empty if the table is.
template <typename Row, typename... Parameters, typename... Arguments>
Launch over_table(const Context& context, void (*kernel)(const Row*, Parameters...), unsigned threads,
                  const std::vector<Row>& rows, Arguments... arguments) {
  if (rows.empty()) return {};
  return with_table(context, kernel, {static_cast<unsigned>(rows.size()), threads}, rows, arguments...);
}

}  // namespace whelp::cuda
