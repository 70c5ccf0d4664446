#include "graph/passes/pieces.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace whelp {
namespace {

/// The fewest rows that are a whole number of sequences for every attention, and fit for a cut.
int64_t sequence_rows(const Graph& graph) {
  int64_t rows = kPieceRows;
  for (const Node& node : graph.nodes) {
    if (const auto* attention = node.op.as<op::Attention>()) rows = std::lcm(rows, attention->length);
    if (const auto* linear = node.op.as<op::LinearAttention>()) rows = std::lcm(rows, linear->length);
    if (const auto* convolution = node.op.as<op::Convolution>()) rows = std::lcm(rows, convolution->length);
    if (const auto* rule = node.op.as<op::DeltaRule>()) rows = std::lcm(rows, rule->length);
    if (const auto* sums = node.op.as<op::KeyValueSums>()) rows = std::lcm(rows, sums->length);
  }
  return rows;
}

int64_t piece_bytes_of(const TensorType& type, int64_t preferred_rows, int64_t max_bytes) {
  if (type.bytes() <= max_bytes) return type.bytes();
  const int64_t row_bytes = type.shape.size() > 1 ? type.row_bytes() : size_of(type.dtype);
  const int64_t fitting_rows = max_bytes / row_bytes;
  if (fitting_rows < kPieceRows) fail("{} has rows too long for a device that binds {} bytes at most", type, max_bytes);
  const int64_t unit = fitting_rows >= preferred_rows ? preferred_rows : kPieceRows;
  return fitting_rows / unit * unit * row_bytes;
}

}  // namespace

std::vector<int64_t> piece_bytes_of(const Graph& graph, int64_t max_bytes) {
  const int64_t activation_rows = sequence_rows(graph);
  std::vector<int64_t> sizes(graph.values.size());
  std::ranges::transform(graph.values, sizes.begin(), [&](const ValueInfo& info) {
    return piece_bytes_of(info.type, info.origin == Origin::variable ? kPieceRows : activation_rows, max_bytes);
  });
  return sizes;
}

std::vector<int64_t> cut_into_pieces(int64_t bytes, int64_t piece_bytes) {
  std::vector<int64_t> sizes;
  for (int64_t done = 0; done < bytes; done += piece_bytes) sizes.push_back(std::min(piece_bytes, bytes - done));
  return sizes;
}

}  // namespace whelp
