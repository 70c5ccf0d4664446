#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

// Tensors of the caller's own. Functions on them only queue work, which a device does in the order of the calls; a read
// waits for it. A device and its tensors are for one thread at a time. Calls throw InputError and Error.

namespace whelp {

enum class ElementType : uint8_t { f64, f32, f16, bf16, i32, i8 };

/// An open device. Copies share it, and it closes when the last of them and the last of its tensors are gone.
class DeviceHandle {
 public:
  /// The choice's precision does not bind the tensors' types. "f32" or "bf16" is that of Muon's matmuls.
  explicit DeviceHandle(const DeviceChoice& choice = {}, const NoticeCallback& on_notice = {});

  /// As in "cuda:0".
  [[nodiscard]] const std::string& id() const;

  /// These two go around calls on memory that is shared with a cudaStream_t. The first makes later calls wait for what
  /// is now in the stream. The second makes the stream wait for the calls so far, and gives the thread back the CUDA
  /// device that was current before. The host never waits, and on a CPU they do nothing.
  void wait_for(void* stream) const;
  void hand_over(void* stream) const;

  /// A device that is opened twice counts as two, whose tensors cannot be mixed.
  bool operator==(const DeviceHandle&) const = default;

 private:
  friend struct Internals;
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// A dense, row-major tensor on a device. This is a handle: copies share the memory, and the last one frees it.
class Tensor {
 public:
  /// No tensor, for where one is optional.
  Tensor() = default;

  /// A size may be 0, and an empty shape has one element.
  static Tensor zeros(const DeviceHandle& device, ElementType type, const std::vector<int64_t>& shape);
  /// Places the tensors side by side, so that WebGPU can work on many in one dispatch. They are freed together.
  static std::vector<Tensor> many_zeros(const DeviceHandle& device, ElementType type,
                                        const std::vector<std::vector<int64_t>>& shapes);
  /// A tensor over the caller's dense memory on a CPU or a CUDA device, which must last until the calls on it are
  /// done. It must be aligned to an element, and on CUDA to 16 bytes. Wrapping it again compiles nothing again.
  static Tensor wrap(const DeviceHandle& device, ElementType type, const std::vector<int64_t>& shape, void* memory);
  /// See write().
  template <std::ranges::contiguous_range Values>
  static Tensor from(const DeviceHandle& device, ElementType type, const std::vector<int64_t>& shape,
                     const Values& values) {
    Tensor tensor = zeros(device, type, shape);
    tensor.write(values);
    return tensor;
  }

  explicit operator bool() const { return impl_ != nullptr; }
  [[nodiscard]] const DeviceHandle& device() const;
  [[nodiscard]] ElementType type() const;
  [[nodiscard]] const std::vector<int64_t>& shape() const;
  [[nodiscard]] int64_t elements() const;
  /// Where the elements are on a CPU or a CUDA device, for as long as a handle is held. Null if there are none.
  [[nodiscard]] void* data() const;

  /// Takes a value for each element: float or double for any float type, rounded to nearest; int32_t for i32; int8_t
  /// for i8. The values may be reused as soon as it returns.
  template <std::ranges::contiguous_range Values>
  void write(const Values& values) const {
    write_values(type_of<std::ranges::range_value_t<Values>>(), std::ranges::data(values), std::ranges::ssize(values));
  }
  /// T is one of the types that write() takes.
  template <typename T>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(elements());
    read_values(type_of<T>(), values.data());
    return values;
  }

  /// Queues a copy of another tensor of this shape on this device, rounded to this type. Both are f32, f16 or bf16.
  void copy_from(const Tensor& source) const;

  /// These two copy all the elements as they are stored.
  void write_bytes(std::span<const std::byte> bytes) const;
  [[nodiscard]] std::vector<std::byte> read_bytes() const;

 private:
  friend struct Internals;
  struct Impl;

  template <typename T>
  static constexpr ElementType type_of() {
    if constexpr (std::is_same_v<T, double>) {
      return ElementType::f64;
    } else if constexpr (std::is_same_v<T, float>) {
      return ElementType::f32;
    } else if constexpr (std::is_same_v<T, int32_t>) {
      return ElementType::i32;
    } else {
      static_assert(std::is_same_v<T, int8_t>, "a tensor's values are float, double, int32_t or int8_t");
      return ElementType::i8;
    }
  }
  void write_values(ElementType type, const void* values, int64_t count) const;
  void read_values(ElementType type, void* values) const;

  std::shared_ptr<const Impl> impl_;
};

}  // namespace whelp
