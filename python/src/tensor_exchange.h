#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "whelp/tensor.h"

// How tensors pass between Python and a device, through DLPack. No Tensor is ever a Python object, because any thread
// may drop one of those at any time.

namespace whelp::python {

/// A caller's tensor, with the name that it has in messages.
using Argument = std::pair<std::string, nanobind::ndarray<nanobind::ro>>;
using Lent = nanobind::ndarray<nanobind::array_api>;

/// Takes a name such as "f32".
ElementType element_type(const std::string& name);

/// A device that Python's threads take turns on. Copies share it.
class SharedDevice {
 public:
  /// `ordinal` is CUDA's number for the device, and negative for a CPU.
  SharedDevice(const std::string& id, int ordinal);

  /// Calls `work` without the GIL, after what is in the stream and before what follows there. Lends the tensors that
  /// it gives.
  std::vector<Lent> run(uintptr_t stream, const std::function<std::vector<Tensor>()>& work);
  /// For destroying what is on the device.
  [[nodiscard]] std::unique_lock<std::mutex> lock() const { return std::unique_lock(shared_->turn); }

  /// Only within run().
  [[nodiscard]] Tensor wrap(const Argument& argument) const;
  [[nodiscard]] Tensor wrap(const std::optional<Argument>& argument) const {
    return argument ? wrap(*argument) : Tensor();
  }

 private:
  /// A result, and the stream that may be reading it.
  struct Loan {
    Tensor tensor;
    void* stream = nullptr;
  };

  struct Shared {
    std::mutex turn;
    std::mutex returns;
    /// What Python has let go of since the last call.
    std::vector<Loan> returned;
  };

  Lent lend(Loan loan);
  void take_back_loans(void* current_stream);

  DeviceHandle device_;
  int ordinal_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

void bind_optimizer(nanobind::module_& module);

}  // namespace whelp::python
