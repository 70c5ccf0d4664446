#include "api/tensor/storage.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/memory_planner.h"
#include "graph/passes/pieces.h"

namespace whelp {
namespace {

/// It has no addresses yet.
DeviceTensor cut_as_variable(const TensorType& type, const DeviceInfo& device) {
  if (type.elements() == 0) return {type};
  const TensorType seen{type.dtype, shape_in_graphs(type, device)};
  Graph graph;
  const ValueId id = graph.variable({}, seen).id();
  const int64_t piece_bytes = piece_bytes_of(graph, device.max_tensor_bytes)[id];
  return {seen, piece_bytes, std::vector<Address>(ceil_div(seen.bytes(), piece_bytes))};
}

/// A host would promise the memory, and end the process when it is touched.
void check_room(const Device& device, std::span<const TensorType> types) {
  constexpr double kGibibyte = 1 << 30;
  constexpr double kWorthAsking = 64 << 20;
  double bytes = 0;
  for (const TensorType& type : types) bytes += static_cast<double>(type.bytes());
  if (bytes < kWorthAsking) return;
  if (const auto available = static_cast<double>(device.available_bytes()); bytes > available) {
    refuse("tensors of {:.1f} GiB do not fit on {}, which has {:.1f} GiB free", bytes / kGibibyte, device.info().id,
           available / kGibibyte);
  }
}

}  // namespace

Shape shape_in_graphs(const TensorType& type, const DeviceInfo& device) {
  const int64_t fitting = device.max_tensor_bytes / size_of(full_precision(type.dtype));
  const bool cannot_be_cut = type.elements() > fitting && type.columns() > fitting / kPieceRows;
  return type.shape.empty() || cannot_be_cut ? Shape{type.elements()} : type.shape;
}

std::vector<std::shared_ptr<const Storage>> allocate_storage(Device& device, std::span<const TensorType> types) {
  check_room(device, types);
  std::vector<Storage> tensors;
  std::vector<int64_t> sizes;
  for (const TensorType& type : types) {
    const DeviceTensor& placed = tensors.emplace_back(Storage{type, cut_as_variable(type, device.info())}).placed;
    std::ranges::copy(cut_into_pieces(placed.bytes(), placed.piece_bytes), std::back_inserter(sizes));
  }
  const Layout layout = pack_memory(sizes, {device.info().max_buffer_bytes});
  std::vector<std::shared_ptr<Buffer>> buffers;
  buffers.reserve(layout.buffer_bytes.size());
  for (const int64_t bytes : layout.buffer_bytes) buffers.push_back(device.allocate(bytes, std::byte{0}));

  std::vector<std::shared_ptr<const Storage>> result;
  auto placement = layout.placements.begin();
  for (Storage& tensor : tensors) {
    for (Address& piece : tensor.placed.pieces) {
      piece = {tensor.buffers.emplace_back(buffers[placement->buffer]).get(), placement->offset};
      ++placement;
    }
    result.push_back(std::make_shared<const Storage>(std::move(tensor)));
  }
  return result;
}

}  // namespace whelp
