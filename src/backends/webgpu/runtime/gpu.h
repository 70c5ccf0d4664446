#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/device.h"
#include "graph/memory_planner.h"

// All that whelp asks of WebGPU. Only gpu.cpp calls its C API.

namespace whelp::webgpu {

/// Copies and bindings come in whole words.
constexpr int64_t kWordBytes = 4;

struct Limits {
  int64_t buffer_bytes = int64_t{256} << 20;
  int64_t binding_bytes = int64_t{128} << 20;
  bool subgroups = false;
  bool f16 = false;
};

struct Adapter {
  enum class Kind : uint8_t { discrete, integrated, unknown, software };

  std::string name;
  std::string api;
  std::string driver;
  Kind kind = Kind::unknown;
  uint32_t vendor_id = 0;
  uint32_t device_id = 0;
  Limits limits;
};

/// A range of a buffer, for a shader to see.
struct Slice {
  Address address;
  int64_t bytes = 0;
  DType dtype = DType::f32;

  explicit operator bool() const { return bytes > 0; }
  [[nodiscard]] int64_t end() const { return address.offset + bytes; }
  [[nodiscard]] int64_t elements() const { return bytes / size_of(dtype); }
  /// Widened at the front, to where a binding may start.
  [[nodiscard]] Slice aligned() const {
    const int64_t before = address.offset % kTensorAlignment;
    return {{address.buffer, address.offset - before}, bytes + before, dtype};
  }
  bool operator==(const Slice& other) const {
    return address.buffer == other.address.buffer && address.offset == other.address.offset && bytes == other.bytes;
  }
};

/// A compute shader, with what it is to run on. Binding 0 holds `uniforms`, and `bindings` follow.
struct Job {
  struct Binding {
    Slice slice;
    bool writable = false;
  };

  std::string label;
  std::string source;
  std::vector<uint32_t> uniforms;
  std::vector<Binding> bindings;
  std::array<uint32_t, 2> workgroups{};
};

/// A job with its pipeline and bind group made, ready to be submitted any number of times.
struct Dispatch;

/// The likely fastest first. OpenGL adapters are left out.
std::vector<Adapter> list_adapters();

/// A device and its queue. Whatever WebGPU reports (an invalid call, no memory, a lost device) is thrown as an Error.
class Gpu {
 public:
  /// With `minimal`, it gets WebGPU's default limits and no optional feature.
  Gpu(int adapter_index, bool minimal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] const Adapter& adapter() const;
  /// Those in force.
  [[nodiscard]] const Limits& limits() const;
  /// Of the buffers that exist.
  [[nodiscard]] int64_t allocated_bytes() const;

  /// Full of zeros.
  std::unique_ptr<Buffer> create_buffer(int64_t bytes);
  /// Of whole words.
  void write(Address target, std::span<const std::byte> bytes);
  std::unique_ptr<Readback> read(Address source, int64_t bytes);

  /// Jobs with the same source share a pipeline.
  std::shared_ptr<const Dispatch> prepare(const Job& job);
  void submit(std::span<const std::shared_ptr<const Dispatch>> dispatches);
  void wait_until_idle();

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace whelp::webgpu
