#include <algorithm>
#include <utility>

#include "backends/webgpu/gemm/tuning.h"
#include "backends/webgpu/runtime/lowering.h"
#include "backends/webgpu/runtime/memory_size.h"
#include "backends/webgpu/runtime/program.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/system.h"

namespace whelp::webgpu {
namespace {

DeviceInfo describe(int index, const Adapter& adapter, const Limits& limits, std::optional<int64_t> own_memory) {
  const bool is_software = adapter.kind == Adapter::Kind::software;
  DeviceInfo info{.id = fmt::format("webgpu:{}", index),
                  .name = adapter.name,
                  .memory_bytes = own_memory.value_or(total_host_memory()),
                  .precisions = {DType::f32},
                  .features = {adapter.api, fmt::format("bindings of {} MiB", limits.binding_bytes >> 20)},
                  .max_buffer_bytes = limits.buffer_bytes,
                  .max_tensor_bytes = limits.binding_bytes,
                  .is_asynchronous = true,
                  .is_slow = is_software};
  if (limits.subgroups) info.features.emplace_back("subgroups");
  if (limits.f16) {
    info.precisions.push_back(DType::f16);
    info.features.emplace_back("f16");
  }
  if (is_software) info.features.emplace_back("software");
  return info;
}

class WebGpuDevice final : public Device {
 public:
  WebGpuDevice(int index, const DeviceOptions& options)
      : gpu_(index, options.portable),
        deterministic_(options.deterministic),
        own_memory_(dedicated_memory(gpu_.adapter())),
        info_(describe(index, gpu_.adapter(), gpu_.limits(), own_memory_)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  /// A guess: the desktop and other programs need some too.
  [[nodiscard]] int64_t available_bytes() const override {
    return own_memory_ ? *own_memory_ / 5 * 4 - gpu_.allocated_bytes() : available_host_memory() / 3 * 2;
  }

  [[nodiscard]] std::set<Fusion> fusions() const override {
    std::set<Fusion> taken = common_fusions();
    taken.erase(Fusion::residual_norm_grad);
    return taken;
  }

  std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte byte) override {
    std::unique_ptr<Buffer> buffer = gpu_.create_buffer(bytes);
    std::vector<Kernel> fills;
    for (int64_t done = 0; byte != std::byte{0} && done < bytes; done += Limits{}.binding_bytes) {
      const Slice part{{buffer.get(), done}, std::min(bytes - done, Limits{}.binding_bytes)};
      fills.push_back(fill(part, std::to_integer<uint32_t>(byte) * 0x01010101U));
    }
    WebGpuProgram(gpu_, {fills}).run();
    return buffer;
  }

  void write(Address target, std::span<const std::byte> bytes) override {
    const int64_t size = std::ssize(bytes);
    const int64_t head = std::min(round_up(target.offset, kWordBytes) - target.offset, size);
    const int64_t tail = head + (size - head) / kWordBytes * kWordBytes;
    if (head > 0) write_within_word(target, bytes.first(head));
    if (tail > head) gpu_.write({target.buffer, target.offset + head}, bytes.subspan(head, tail - head));
    if (size > tail) write_within_word({target.buffer, target.offset + tail}, bytes.subspan(tail));
  }

  std::unique_ptr<Readback> read(Address source, int64_t bytes) override { return gpu_.read(source, bytes); }

  int64_t scratch_bytes(const Instruction& call) override { return lowered(call, default_tile).scratch_bytes; }

  std::unique_ptr<Program> compile(std::vector<Instruction> instructions) override {
    const auto tile = [&] { return deterministic_ ? default_tile() : fastest_tile(gpu_, tuning()); };
    std::vector<std::vector<Kernel>> kernels;
    kernels.reserve(instructions.size());
    for (const Instruction& call : instructions) kernels.push_back(lowered(call, tile).kernels);
    return std::make_unique<WebGpuProgram>(gpu_, std::move(kernels));
  }

 private:
  /// WebGPU copies only whole words, and a tensor in f16 or i8 may end within one.
  void write_within_word(Address target, std::span<const std::byte> bytes) {
    uint32_t mask = 0;
    uint32_t bits = 0;
    for (int64_t shift = target.offset % kWordBytes * 8; const std::byte byte : bytes) {
      mask |= 0xffU << shift;
      bits |= std::to_integer<uint32_t>(byte) << shift;
      shift += 8;
    }
    const Kernel splice{
        .shader = "splice",
        .buffers = {{"words", Slice{target, std::ssize(bytes)}.aligned()}},
        .parameters = {{"at", target.offset % kTensorAlignment / kWordBytes}, {"mask", mask}, {"bits", bits}}};
    WebGpuProgram(gpu_, {{splice}}).run();
  }

  [[nodiscard]] Lowering lowered(const Instruction& call, std::function<Tile()> tile) const {
    for (const auto* operands : {&call.inputs, &call.outputs}) {
      for (const Operand& operand : *operands) {
        if (size_of(operand.dtype) == kFloatBytes || operand.dtype == DType::i8 || is_blocks(operand.dtype)) continue;
        if (operand.dtype == DType::f16 && gpu_.limits().f16) continue;
        if (operand.dtype == DType::bf16 && call.op.is<op::Cast>() && operands == &call.inputs) continue;
        if (operand.dtype == DType::bf16 && call.op.is<op::Embedding>()) continue;
        fail("device webgpu has no {} in {}", traits(call.op).name, operand.dtype);
      }
    }
    Lowering out{gpu_.limits(), std::move(tile), call.scratch};
    call.op.visit([&](const auto& kind) {
      if constexpr (requires { lower(out, kind, call); }) {
        lower(out, kind, call);
      } else {
        fail("device webgpu has no operation {}", kind.kTraits.name);
      }
    });
    return out;
  }

  Gpu gpu_;
  bool deterministic_;
  std::optional<int64_t> own_memory_;
  DeviceInfo info_;
};

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices;
  for (const Adapter& adapter : list_adapters()) {
    devices.push_back(describe(static_cast<int>(devices.size()), adapter, adapter.limits, dedicated_memory(adapter)));
  }
  return devices;
}

std::unique_ptr<Device> open(int index, const DeviceOptions& options) {
  return std::make_unique<WebGpuDevice>(index, options);
}

constexpr Backend kBackend{list_devices, open};

}  // namespace

WHELP_BACKEND_ENTRY_POINT(webgpu) { return &kBackend; }

}  // namespace whelp::webgpu
