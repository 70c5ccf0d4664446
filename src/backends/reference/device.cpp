#include "backends/reference/kernels.h"
#include "backends/reference/late_copies.h"
#include "backends/reference/mirrored_ranks.h"
#include "core/error.h"
#include "core/system.h"

namespace whelp::reference {
namespace {

DeviceInfo describe() {
  return {.id = "reference",
          .name = "plain loops in double precision",
          .memory_bytes = total_host_memory(),
          .precisions = {DType::f32, DType::bf16, DType::f16},
          .has_fp8 = true,
          .stacks_matmuls = true,
          .rates = {.offload_bytes_per_second = 1e10},
          .is_slow = true};
}

class ReferenceDevice final : public HostDevice {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  /// None: what a fused operation means is what this back end computes without it.
  [[nodiscard]] std::set<Fusion> fusions() const override { return {}; }
  /// For tests alone: it reaches no other process, and so it has no link_id.
  void link(int, int ranks, const std::function<void(std::span<std::byte>)>&) override {
    others_ = MirroredRanks(ranks);
  }

 protected:
  Kernel prepare(const Instruction& instruction) override {
    return instruction.op.visit([&](const auto& kind) -> Kernel {
      if constexpr (requires { run(kind, instruction); }) {
        return {[kind](const Instruction& call) { run(kind, call); }};
      } else if constexpr (requires { others_.run(kind, instruction); }) {
        return {[this, kind](const Instruction& call) { others_.run(kind, call); }};
      } else if constexpr (requires { copies_.run(kind, instruction); }) {
        return {[this, kind](const Instruction& call) { copies_.run(kind, call); }};
      } else {
        fail("device reference has no operation {}", kind.kTraits.name);
      }
    });
  }

 private:
  DeviceInfo info_ = describe();
  MirroredRanks others_;
  LateCopies copies_;
};

constexpr Backend kBackend{
    .list = [] { return std::vector{describe()}; },
    .open = [](int, const DeviceOptions&) -> std::unique_ptr<Device> { return std::make_unique<ReferenceDevice>(); },
};

}  // namespace

WHELP_BACKEND_ENTRY_POINT(reference) { return &kBackend; }

}  // namespace whelp::reference
