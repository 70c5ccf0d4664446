#include "whelp/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "api/tensor/call.h"
#include "core/error.h"

namespace whelp {
namespace {

/// In the order of ElementType.
constexpr std::array kDTypes{DType::f64, DType::f32, DType::f16, DType::bf16, DType::i32, DType::i8};
constexpr int64_t kMaxElements = int64_t{1} << 48;

void check_shape(const Shape& shape) {
  int64_t extent = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxElements / extent) {
      refuse("[{}] is not a tensor's shape: its sizes must be 0 or more, and give at most 2^48 elements",
             fmt::join(shape, ", "));
    }
    extent *= std::max<int64_t>(size, 1);
  }
}

void check_convertible(const TensorType& tensor, DType values) {
  if (values != tensor.dtype && !(is_float(values) && is_float(tensor.dtype))) {
    refuse(
        "a tensor of {} is not written or read as {}: use float or double for a float type, int32_t for i32, and "
        "int8_t for i8",
        tensor, values);
  }
}

}  // namespace

DType dtype_of(ElementType type) {
  const auto index = static_cast<size_t>(type);
  if (index >= kDTypes.size()) refuse("{} is not an ElementType", index);
  return kDTypes[index];
}

DeviceHandle::Impl& Internals::of(const DeviceHandle& device) {
  if (!device.impl_) refuse("this DeviceHandle has been moved from");
  return *device.impl_;
}

const Tensor::Impl& Internals::of(const Tensor& tensor) {
  if (!tensor) refuse("this Tensor is an empty handle: make one with Tensor::zeros or Tensor::from");
  return *tensor.impl_;
}

Tensor Internals::tensor(const DeviceHandle& device, std::shared_ptr<const Storage> storage) {
  Tensor handle;
  handle.impl_ = std::make_shared<const Tensor::Impl>(device, std::move(storage));
  return handle;
}

DeviceHandle::DeviceHandle(const DeviceChoice& choice, const NoticeCallback& on_notice)
    : impl_(std::make_shared<Impl>(open_device(choice, on_notice))) {}

const std::string& DeviceHandle::id() const { return Internals::of(*this).device->info().id; }

void DeviceHandle::wait_for(void* stream) const {
  Internals::of(*this).device->wait_for(reinterpret_cast<uintptr_t>(stream));
}

void DeviceHandle::hand_over(void* stream) const {
  Internals::of(*this).device->hand_over(reinterpret_cast<uintptr_t>(stream));
}

// NOLINTNEXTLINE(bugprone-exception-escape): nothing moves from a tensor's own handle
Tensor::Impl::~Impl() {
  const bool is_last = storage.use_count() == 1;
  storage.reset();
  if (is_last) Internals::of(device).programs.drop_stale();
}

Tensor Tensor::zeros(const DeviceHandle& device, ElementType type, const std::vector<int64_t>& shape) {
  return many_zeros(device, type, std::vector<Shape>(1, shape)).front();
}

std::vector<Tensor> Tensor::many_zeros(const DeviceHandle& device, ElementType type,
                                       const std::vector<std::vector<int64_t>>& shapes) {
  std::vector<TensorType> types;
  for (const Shape& shape : shapes) {
    check_shape(shape);
    types.push_back({dtype_of(type), shape});
  }
  std::vector<Tensor> tensors;
  for (auto& storage : allocate_storage(*Internals::of(device).device, types)) {
    tensors.push_back(Internals::tensor(device, std::move(storage)));
  }
  return tensors;
}

Tensor Tensor::wrap(const DeviceHandle& device, ElementType type, const std::vector<int64_t>& shape, void* memory) {
  check_shape(shape);
  auto& owner = Internals::of(device);
  if (owner.foreign.trim()) owner.programs.drop_stale();
  return Internals::tensor(device, owner.foreign.wrap({dtype_of(type), shape}, memory));
}

void* Tensor::data() const {
  if (elements() == 0) return nullptr;
  return Internals::of(device()).device->pointer_to(impl_->storage->placed.address());
}

const DeviceHandle& Tensor::device() const { return Internals::of(*this).device; }
const std::vector<int64_t>& Tensor::shape() const { return Internals::type_of(*this).shape; }
int64_t Tensor::elements() const { return Internals::type_of(*this).elements(); }

ElementType Tensor::type() const {
  return static_cast<ElementType>(std::ranges::find(kDTypes, Internals::type_of(*this).dtype) - kDTypes.begin());
}

void Tensor::copy_from(const Tensor& source) const {
  const auto floats = {DType::f32, DType::f16, DType::bf16};
  TensorCall call("copy_from");
  call.add(*this, "the target", floats);
  call.add(source, "the source", floats);
  if (source.shape() != shape()) {
    refuse("copy_from: the source is {}, and must have the shape of the target, {}", Internals::type_of(source),
           Internals::type_of(*this));
  }
  if (elements() == 0) return;
  call.run("", [](Graph& graph, std::span<const Value> arguments) {
    const Value copy = graph.declare(arguments[0].type());
    graph.append(op::Cast{}, {arguments[1]}, {copy});
    graph.store(arguments[0], copy);
    return std::vector<Value>{};
  });
}

void Tensor::write_bytes(std::span<const std::byte> bytes) const {
  const TensorType& own = Internals::type_of(*this);
  if (std::ssize(bytes) != own.bytes()) refuse("{} has {} bytes, but {} were given", own, own.bytes(), bytes.size());
  write_pieces(*Internals::of(device()).device, impl_->storage->placed, bytes);
}

std::vector<std::byte> Tensor::read_bytes() const {
  if (elements() == 0) return {};
  return PendingTensor(*Internals::of(device()).device, impl_->storage->placed).wait().bytes;
}

void Tensor::write_values(ElementType type, const void* values, int64_t count) const {
  const TensorType& own = Internals::type_of(*this);
  check_convertible(own, dtype_of(type));
  if (count != own.elements()) refuse("{} has {} elements, but {} values were given", own, own.elements(), count);
  if (dtype_of(type) == own.dtype) {
    write_bytes({static_cast<const std::byte*>(values), static_cast<size_t>(own.bytes())});
    return;
  }
  std::vector<std::byte> bytes(own.bytes());
  convert(values, dtype_of(type), bytes.data(), own.dtype, count);
  write_bytes(bytes);
}

void Tensor::read_values(ElementType type, void* values) const {
  const TensorType& own = Internals::type_of(*this);
  check_convertible(own, dtype_of(type));
  convert(read_bytes().data(), own.dtype, values, dtype_of(type), own.elements());
}

}  // namespace whelp
