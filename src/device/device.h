#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/instruction.h"
#include "graph/fusion/fusion.h"

// What a back end implements. A device has one queue: writes, runs and reads take effect in the order of the calls,
// and only Readback::wait waits for them. A device is used from one thread at a time and outlives all that it makes.

namespace whelp {

/// Roughly what a device reaches, by its specification and not by timing, so that a choice between plans is the same on
/// every run. Only the ratios matter. These are a CPU's.
struct NominalRates {
  double flops_per_second = 1e11;
  double bytes_per_second = 2e10;
  /// What every instruction takes besides.
  double launch_seconds = 5e-6;
  /// Of copies to and from the host that run beside the kernels. If it is 0, the device has no op::StartOffload.
  double offload_bytes_per_second = 0;
};

struct DeviceInfo {
  std::string id;    // as --device takes it: "cpu", "cuda:0"
  std::string name;  // of the hardware
  int64_t memory_bytes = 0;
  /// The types that models can compute in, fastest first.
  std::vector<DType> precisions;
  /// It has the operations of graph/ops/fp8.h, and bf16.
  bool has_fp8 = false;
  /// It has the operations of graph/ops/stacked.h.
  bool stacks_matmuls = false;
  std::vector<std::string> features;
  NominalRates rates;
  int64_t max_buffer_bytes = std::numeric_limits<int64_t>::max();
  /// The most that a kernel can see of a buffer at once. Larger tensors reach the device in pieces.
  int64_t max_tensor_bytes = std::numeric_limits<int64_t>::max();
  /// If not empty, it has the operations of graph/ops/reduction.h. Two processes see the same text only if they have
  /// the same piece of hardware.
  std::string link_id;
  /// Program::run returns before its work is done.
  bool is_asynchronous = false;
  /// A check or an emulation, which "auto" never takes.
  bool is_slow = false;
};

struct DeviceOptions {
  /// Kernels are picked by rule and not by timing, and none depends on the order of threads.
  bool deterministic = false;
  /// Leaves out the kernels for particular chips and, on WebGPU, every optional feature and raised limit.
  bool portable = false;
  /// For a CPU; 0 means all its cores.
  int threads = 0;
};

/// Which kernel timing chose for each problem. A key names the hardware and the library too.
using KernelPicks = std::map<std::string, std::string>;

/// A device's memory of what timing chose.
struct Tuning {
  /// What this run has used, or must use in order to continue a checkpoint.
  KernelPicks picks;
  /// From other runs.
  KernelPicks cached;

  /// The index in `names` of the pick for a problem. Only if none is known does it call `race`, which gives an index.
  size_t pick(const std::string& problem, std::span<const std::string> names, const std::function<size_t()>& race);
};

/// Gives what `compile` gave for the same key in an earlier run, and only otherwise calls it. The key has all that the
/// result depends on.
using KernelCache = std::function<std::string(const std::string& key, const std::function<std::string()>& compile)>;

/// Bytes on their way to the host.
class Readback {
 public:
  Readback() = default;
  Readback(const Readback&) = delete;
  Readback& operator=(const Readback&) = delete;
  virtual ~Readback() = default;

  /// Waits for the bytes and hands them over. Call it once.
  virtual std::vector<std::byte> wait() = 0;
};

class FinishedReadback final : public Readback {
 public:
  explicit FinishedReadback(std::vector<std::byte> bytes) : bytes_(std::move(bytes)) {}
  std::vector<std::byte> wait() override { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

class Program {
 public:
  Program() = default;
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  virtual ~Program() = default;

  virtual void run() = 0;
  /// Runs once, waits, and returns the seconds that each instruction took.
  virtual std::vector<double> profile() = 0;
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  /// What can still be allocated, less what the back end's libraries are going to need.
  [[nodiscard]] virtual int64_t available_bytes() const = 0;
  [[nodiscard]] virtual std::set<Fusion> fusions() const = 0;

  /// Every byte of the new buffer is `fill`.
  virtual std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte fill) = 0;
  /// For variables of Role::offloaded.
  virtual std::unique_ptr<Buffer> allocate_on_host(int64_t bytes) { return allocate(bytes, std::byte{0}); }
  /// Zeros, for weights. On the host they take no memory until they are written.
  virtual std::unique_ptr<Buffer> allocate_lazily(int64_t bytes) { return allocate(bytes, std::byte{0}); }
  /// Null, unless kernels can read blocks where they lie on the host: at an even address, with nothing readable around.
  virtual std::unique_ptr<Buffer> map(std::span<const std::byte> /*blocks*/) { return nullptr; }
  /// `bytes` may be reused as soon as this returns.
  virtual void write(Address target, std::span<const std::byte> bytes) = 0;
  virtual std::unique_ptr<Readback> read(Address source, int64_t bytes) = 0;

  /// Asked while planning, so the operands have no addresses yet. An operation that the device lacks is an error.
  virtual int64_t scratch_bytes(const Instruction& instruction) = 0;
  virtual std::unique_ptr<Program> compile(std::vector<Instruction> instructions) = 0;

  // Memory that is shared with another library in this process. A device that cannot share refuses.

  /// The caller keeps the memory alive.
  virtual std::unique_ptr<Buffer> wrap(void* memory, int64_t bytes);
  virtual void* pointer_to(Address address);
  /// Later work waits for what is now in the other library's queue, which on CUDA is a cudaStream_t.
  virtual void wait_for(uintptr_t /*queue*/) {}
  /// Later work in that queue waits for what is now in this one.
  virtual void hand_over(uintptr_t /*queue*/) {}

  /// Joins the devices of other processes, which all call this, for the operations of graph/ops/reduction.h.
  /// `broadcast` gives every rank the bytes of rank 0.
  virtual void link(int rank, int ranks, const std::function<void(std::span<std::byte>)>& broadcast);

  Tuning& tuning() { return tuning_; }
  /// For generated kernels. It keeps nothing until it is replaced.
  KernelCache& kernel_cache() { return kernel_cache_; }

 private:
  Tuning tuning_;
  KernelCache kernel_cache_ = [](const std::string&, const auto& compile) { return compile(); };
};

/// What a back end's entry point gives.
struct Backend {
  /// The fastest first. Throws the reason if the back end cannot work on this machine.
  std::vector<DeviceInfo> (*list)();
  std::unique_ptr<Device> (*open)(int index, const DeviceOptions& options);
};

/// The number rises with every release that changes this interface or the operations. A back end's name follows it, so
/// that several can be linked into one program.
constexpr const char* kBackendEntryPoint = "whelp_backend_v3_";

#define WHELP_BACKEND_ENTRY_POINT(name) \
  extern "C" __attribute__((visibility("default"))) const ::whelp::Backend* whelp_backend_v3_##name()

}  // namespace whelp
