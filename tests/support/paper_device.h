#pragma once

#include "device/device.h"
#include "whelp/error.h"

namespace whelp::testing {

/// An H100 on paper: plans can be made for it, with every fusion, but nothing runs.
class PaperDevice final : public Device {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return claimed; }
  [[nodiscard]] int64_t available_bytes() const override { return claimed.memory_bytes; }
  [[nodiscard]] std::set<Fusion> fusions() const override { return all_fusions(); }
  int64_t scratch_bytes(const Instruction&) override { return 0; }

  std::unique_ptr<Buffer> allocate(int64_t, std::byte) override { cannot_run(); }
  void write(Address, std::span<const std::byte>) override { cannot_run(); }
  std::unique_ptr<Readback> read(Address, int64_t) override { cannot_run(); }
  std::unique_ptr<Program> compile(std::vector<Instruction>) override { cannot_run(); }

  DeviceInfo claimed{
      .id = "paper",
      .memory_bytes = int64_t{80} << 30,
      .precisions = {DType::bf16, DType::f16, DType::f32},
      .has_fp8 = true,
      .stacks_matmuls = true,
      .rates = {.flops_per_second = 6e14, .bytes_per_second = 2.8e12, .offload_bytes_per_second = 2.5e10}};

 private:
  [[noreturn]] static void cannot_run() { throw Error("nothing runs on paper"); }
};

}  // namespace whelp::testing
