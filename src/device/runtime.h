#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/host_tensor.h"
#include "device/device.h"
#include "device/plan.h"

namespace whelp {

/// A tensor on its way to the host, as it was when it was asked for.
class PendingTensor {
 public:
  PendingTensor(Device& device, const DeviceTensor& tensor);

  HostTensor wait() &&;

 private:
  TensorType type_;
  std::vector<std::unique_ptr<Readback>> pieces_;
};

/// Writes over a tensor from its byte `first` on.
void write_pieces(Device& device, const DeviceTensor& tensor, std::span<const std::byte> bytes, int64_t first = 0);

/// A loaded plan. It must not outlive its runtime.
class Executable {
 public:
  /// An input keeps its contents until it is written again.
  void write(const std::string& input, std::span<const std::byte> bytes);
  template <typename T>
  void write(const std::string& input, std::span<const T> elements) {
    write(input, std::as_bytes(elements));
  }
  template <typename T>
  void write_one(const std::string& input, const T& value) {
    write(input, std::span(&value, 1));
  }

  [[nodiscard]] bool has_input(const std::string& input) const { return inputs_.contains(input); }
  [[nodiscard]] const TensorType& input_type(const std::string& input) const;

  /// Each stage once.
  void run();
  /// The caller runs the stages in order, and no other plan of the runtime between them.
  void run_stage(size_t stage) { programs_.at(stage)->run(); }
  [[nodiscard]] size_t stages() const { return programs_.size(); }
  /// Runs each stage once, and gives the seconds that each of the plan's nodes took.
  std::vector<double> profile();

  PendingTensor read(const std::string& output);

 private:
  friend class Runtime;
  explicit Executable(Device& device) : device_(&device) {}

  Device* device_;
  std::vector<std::shared_ptr<Buffer>> buffers_;
  std::map<std::string, DeviceTensor> inputs_;
  std::map<std::string, DeviceTensor> outputs_;
  std::vector<std::unique_ptr<Program>> programs_;
};

/// The memory that plans share on one device: their variables, by name, and one workspace.
class Runtime {
 public:
  explicit Runtime(Device& device) : device_(&device) {}

  /// Makes a variable of memory that the caller owns and keeps. It must be cut into pieces as a variable is.
  void adopt(const VariableName& name, DeviceTensor tensor);
  /// A runtime that adopts this one's weights and must not outlive it. All else that it allocates goes when it does.
  [[nodiscard]] Runtime borrow_weights() const;
  /// Allocates the plans' new variables, as zeros or as their StateTensor says, and a workspace that is large enough
  /// for each.
  void reserve(std::span<const Plan> plans);
  /// Forgets a variable, and frees its buffers unless others lie in them. Nothing that uses it may run any more.
  void release(const VariableName& name);
  /// What reserving the plans and loading each would allocate, at most.
  [[nodiscard]] int64_t missing_bytes(std::span<const Plan> plans) const;
  /// Compiles a plan, reserving it first if need be. Kernels are timed on the weights, so write those beforehand.
  Executable load(const Plan& plan);

  [[nodiscard]] Device& device() const { return *device_; }
  /// Without the stacks, whose parts are here.
  [[nodiscard]] const std::map<VariableName, DeviceTensor>& variables() const { return variables_; }
  /// The parts of the stack that a variable is in, or else that variable alone.
  [[nodiscard]] std::vector<VariableName> stacked_with(const VariableName& name) const;
  /// The variables that are StateTensors, with the shapes in which they are saved.
  [[nodiscard]] const std::map<VariableName, Shape>& states() const { return states_; }
  /// All that has been allocated on the device so far, less the variables that were released.
  [[nodiscard]] int64_t allocated_bytes() const { return allocated_bytes_; }

  /// Converts to the variable's type. `tensor` may lack the variable's last rows, which are padding.
  void write(const VariableName& name, const TensorView& tensor);
  /// Likewise. But where the device can, blocks become the variable as they lie: then their `owner` is kept, and they
  /// cannot be written again.
  void map_or_write(const VariableName& name, const TensorView& tensor, std::shared_ptr<const void> owner);
  /// Reads as many rows as `shape` has.
  [[nodiscard]] HostTensor read(const VariableName& name, const Shape& shape) const;

 private:
  struct Workspace {
    std::shared_ptr<Buffer> buffer;
    int64_t bytes = 0;
  };

  /// Variables that are allocated as one: the parts of a stack, or one by itself.
  using Unit = std::vector<std::pair<VariableName, DeviceTensor>>;

  std::shared_ptr<Buffer> allocate(int64_t bytes, std::byte fill);
  void allocate_variables(Role role, std::span<Unit> units, const LayoutLimits& limits);
  void reserve_variables(std::span<const Plan> plans);
  [[nodiscard]] DeviceTensor locate(const Plan& plan, const VariableName& name, ValueId id) const;
  [[nodiscard]] DeviceTensor leading_rows(const VariableName& name, const Shape& shape) const;

  Device* device_;
  std::vector<std::shared_ptr<Buffer>> variable_buffers_;
  std::map<VariableName, DeviceTensor> variables_;
  std::vector<std::vector<VariableName>> stacks_;
  std::map<VariableName, Shape> states_;
  std::vector<Workspace> workspaces_;
  std::set<VariableName> mapped_;
  int64_t allocated_bytes_ = 0;
  /// Programs or other runtimes know where the variables are.
  mutable bool has_lent_addresses_ = false;
};

}  // namespace whelp
