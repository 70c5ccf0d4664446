#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/blocks.h"
#include "backends/cpu/simd/decoding.h"
#include "backends/cpu/simd/integers.h"
#include "backends/cpu/simd/pairs.h"
#include "backends/cpu/simd/recurrent.h"
#include "core/error.h"
#include "core/system.h"

namespace whelp::cpu {
namespace {

Machine choose_machine(const DeviceOptions& options) {
  const Vectors vectors = options.portable ? Vectors::portable : usable_vectors();
  const bool native_bf16 = !options.portable && has_fast_bf16();
  return {.simd = &choose_routines(vectors),
          .panels = &choose_panel_routines(vectors),
          .pairs = native_bf16 ? choose_pair_routines(vectors) : nullptr,
          .neurons = &choose_neuron_routines(vectors),
          .integers = &choose_integer_routines(vectors),
          .blocks = &choose_block_routines(vectors),
          .decoding = &choose_decoding_routines(vectors),
          .recurrent = &choose_recurrent_routines(vectors),
          .threads = options.threads > 0 ? options.threads : usable_cores(),
          .native_bf16 = native_bf16};
}

DeviceInfo describe(const Machine& machine) {
  DeviceInfo info{
      .id = "cpu",
      .name = chip_name(),
      .memory_bytes = total_host_memory(),
      .precisions = {DType::f32, DType::bf16},
      .features = {machine.simd->target, fmt::format("{} thread{}", machine.threads, machine.threads == 1 ? "" : "s")}};
  if (machine.native_bf16) {
    info.precisions = {DType::bf16, DType::f32};
    // Checkpoints hold these words, and a resume compares them.
    info.features.emplace_back("bf16 products");
  }
  return info;
}

/// Clipping takes any float. A cast's two sides, an optimizer's copies and the parts of a stack of blocks may be
/// f16. All else is in f32 or bf16.
void check_types(const Instruction& instruction) {
  instruction.op.visit([&]<typename Kind>(const Kind&) {
    if (std::is_same_v<Kind, op::GradientClip> || std::is_same_v<Kind, op::ScaleInPlace>) return;
    constexpr bool kTakesF16 = std::is_same_v<Kind, op::Cast> || std::is_base_of_v<op::Update, Kind>;
    for (const auto* operands : {&instruction.inputs, &instruction.outputs}) {
      for (const Operand& operand : *operands) {
        const bool is_part = std::is_same_v<Kind, op::DequantizeBlocks> && operands == &instruction.inputs;
        if (operand.dtype != DType::f64 && (operand.dtype != DType::f16 || kTakesF16 || is_part)) continue;
        fail("device cpu has no operation {} in {}", Kind::kTraits.name, operand.dtype);
      }
    }
  });
}

class CpuDevice final : public HostDevice {
 public:
  explicit CpuDevice(const DeviceOptions& options) : machine_(choose_machine(options)), info_(describe(machine_)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::set<Fusion> fusions() const override { return common_fusions(); }

 protected:
  void advise(std::span<std::byte> memory) override { prefer_huge_pages(memory); }

  Kernel prepare(const Instruction& instruction) override {
    check_types(instruction);
    return instruction.op.visit([&](const auto& kind) -> Kernel {
      if constexpr (requires { cpu::prepare(kind, instruction, machine_); }) {
        return cpu::prepare(kind, instruction, machine_);
      } else {
        fail("device cpu has no operation {}", kind.kTraits.name);
      }
    });
  }

 private:
  Machine machine_;
  DeviceInfo info_;
};

constexpr Backend kBackend{
    .list = [] { return std::vector{describe(choose_machine({}))}; },
    .open = [](int, const DeviceOptions& options) -> std::unique_ptr<Device> {
      return std::make_unique<CpuDevice>(options);
    },
};

}  // namespace

WHELP_BACKEND_ENTRY_POINT(cpu) { return &kBackend; }

}  // namespace whelp::cpu
