#include "device/cost.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/random.h"
#include "device/expert_sizes.h"
#include "device/runtime.h"
#include "graph/functions.h"

namespace whelp {
namespace {

double flops(const op::Matmul& gemm, const Instruction& call) {
  const auto [m, n, k] = MatmulSizes(gemm, call);
  return 2 * static_cast<double>(m * n) * static_cast<double>(k);
}
double flops(const op::MatmulGelu& fused, const Instruction& call) { return flops(fused.matmul, call); }
double flops(const op::MatmulGeluGrad& fused, const Instruction& call) { return flops(fused.matmul, call); }
double flops(const op::BatchedMatmul& gemm, const Instruction& call) {
  const int64_t k = call.inputs[0].shape[gemm.layout.transpose_a ? 1 : 2];
  return 2 * static_cast<double>(call.outputs[0].elements()) * static_cast<double>(k);
}
/// Tensor cores do two of these in the time of one in bf16.
double flops(const op::Fp8Matmul&, const Instruction& call) { return flops(op::Matmul{false, true}, call) / 2; }
double flops(const op::Fp8MatmulToFp8&, const Instruction& call) { return flops(op::Fp8Matmul{}, call); }
double flops(const op::IntegerMatmul&, const Instruction& call) { return flops(op::Matmul{false, true}, call) / 2; }
double flops(const op::FusedGemv&, const Instruction& call) { return flops(op::Matmul{false, true}, call); }
double flops(const op::QuantizedMatmul&, const Instruction& call) { return flops(op::Matmul{}, call); }
double flops(const op::HeadMatmul& gemm, const Instruction& call) {
  const Operand& neurons = gemm.result == op::HeadMatmul::Result::neurons ? call.outputs[0] : call.inputs[0];
  return 2 * static_cast<double>(neurons.elements()) * static_cast<double>(call.inputs[1].columns());
}

/// The unmasked half of the scores, and the matmul with a state. The keys' gradient takes both halves.
double flops(const op::LinearAttention& attention, const Instruction& call) {
  const int64_t state_terms = call.inputs[op::LinearAttention::kState] ? 2 * call.inputs[1].columns() : 0;
  return static_cast<double>(call.inputs[0].elements()) * static_cast<double>(attention.length + state_terms);
}
double flops(const op::LinearAttentionGrad& grad, const Instruction& call) {
  return flops(grad.attention, call) + static_cast<double>(call.inputs[0].elements() * grad.attention.length);
}
double flops(const op::KeyValueSums&, const Instruction& call) {
  return 2 * static_cast<double>(call.inputs[0].elements()) * static_cast<double>(call.inputs[1].columns());
}

/// Of the op::Projection, or the two plain factors, from input `first` on.
double projection_flops(const Instruction& call, int first) {
  const Operand& x = call.inputs[first];
  return static_cast<double>(call.outputs[0].elements()) * static_cast<double>(x.columns() * size_of(x.dtype));
}
double flops(const op::ProjectedRotate&, const Instruction& call) { return projection_flops(call, 0); }
double flops(const op::ProjectedGate&, const Instruction& call) { return 2 * projection_flops(call, 0); }
double flops(const op::ProjectedGateGrad&, const Instruction& call) {
  return projection_flops(call, 0) + projection_flops(call, op::ProjectedGateGrad::kGradient);
}
double flops(const op::ProjectedAttentionGrad& fused, const Instruction& call) { return flops(fused.grad, call); }
double flops(const op::DequantizedMatmul&, const Instruction& call) { return flops(op::Matmul{true, false}, call); }

/// Each of a matrix's elements is multiplied and added once for each token.
double matrix_flops(const Instruction& call, int matrix) {
  return 2 * static_cast<double>(call.inputs[0].rows()) * static_cast<double>(call.inputs[matrix].elements());
}
double flops(const op::LoraUp&, const Instruction& call) { return matrix_flops(call, op::LoraUp::kB); }
double flops(const op::LoraUpGrad&, const Instruction& call) { return 2 * matrix_flops(call, op::LoraUpGrad::kB); }
double flops(const op::LoraSwiGlu&, const Instruction& call) {
  return matrix_flops(call, op::LoraSwiGlu::kB) + matrix_flops(call, op::LoraSwiGlu::kA);
}
/// It computes the low-rank term again.
double flops(const op::LoraSwiGluGrad&, const Instruction& call) {
  return 3 * matrix_flops(call, op::LoraSwiGluGrad::kB) + 2 * matrix_flops(call, op::LoraSwiGluGrad::kA);
}
double flops(const op::MatmulSwiGlu&, const Instruction& call) { return matrix_flops(call, 1); }
double flops(const op::MatmulSwiGluGrad&, const Instruction& call) {
  return matrix_flops(call, op::MatmulSwiGluGrad::kB);
}

/// Each element of a state is read twice and written once for each token, and the gradient takes twice that.
double flops(const op::DeltaRule& rule, const Instruction& call) {
  return 6 * static_cast<double>(call.inputs[0].rows()) * static_cast<double>(rule.state_width());
}
double flops(const op::DeltaRuleGrad& grad, const Instruction& call) { return 2 * flops(grad.rule, call); }
double flops(const op::CachedDeltaRule& cached, const Instruction& call) { return flops(cached.rule, call); }

/// Each slot meets one expert's matrix.
double expert_flops(const Instruction& call, const Operand& matrices) {
  const ExpertSizes sizes(call);
  const int64_t each = matrices ? matrices.elements() / sizes.experts : 0;
  return 2 * static_cast<double>(sizes.slots) * static_cast<double>(each);
}
double flops(const op::ExpertMatmul&, const Instruction& call) {
  return expert_flops(call, call.inputs[op::ExpertMatmul::kMatrices]);
}
double flops(const op::ExpertMatricesGrad&, const Instruction& call) { return expert_flops(call, call.outputs[0]); }
double flops(const op::FusedExpertMatmul& fused, const Instruction& call) {
  return flops(fused.matmul, call) + expert_flops(call, call.inputs[op::FusedExpertMatmul::kThinMatrices]);
}

using Positions = std::span<const int32_t>;

double mean_visible_keys(const op::Attention& attention, Positions positions) {
  if (positions.empty()) {
    const auto most = static_cast<double>(std::min<int64_t>(attention.window, attention.length));
    return most - most * (most - 1) / (2 * static_cast<double>(attention.length));
  }
  double keys = 0;
  for (int64_t index = 0; index < std::ssize(positions); ++index) {
    const auto t = static_cast<int32_t>(index % attention.length);
    keys += t + 1 - attention.first_key(t, positions[index]);
  }
  return keys / static_cast<double>(positions.size());
}

/// Two matmuls over the visible keys; the gradient has five.
double flops(const op::Attention& attention, const Instruction& call, Positions positions) {
  return 4 * static_cast<double>(call.inputs[0].rows() * HeadSizes(attention, call).width()) *
         mean_visible_keys(attention, positions);
}
double flops(const op::AttentionGrad& grad, const Instruction& call, Positions positions) {
  return 2.5 * flops(grad.attention, call, positions);
}
double flops(const op::AttentionGradWithSums& fused, const Instruction& call, Positions positions) {
  return flops(fused.grad, call, positions);
}

/// What differs from touching each operand once.
int64_t byte_correction(const op::Embedding&, const Instruction& call) {
  return std::min<int64_t>(call.outputs[0].rows() - call.inputs[0].rows(), 0) * call.inputs[0].row_bytes();
}
/// How much of the cache it reads depends on the positions, so none of it counts.
int64_t byte_correction(const op::CachedAttention&, const Instruction& call) {
  return -call.inputs[op::CachedAttention::kPool].bytes();
}
/// Of a pool of states, a row is read or written for each of the slots.
int64_t unused_slot_bytes(const Operand& slots, const Operand& pool) {
  return pool.bytes() / pool.rows() * (pool.rows() - slots.elements());
}
int64_t byte_correction(const op::CachedConvolution&, const Instruction& call) {
  return -unused_slot_bytes(call.inputs[op::CachedConvolution::kSlots], call.inputs[op::CachedConvolution::kPool]);
}
int64_t byte_correction(const op::CachedDeltaRule&, const Instruction& call) {
  return -unused_slot_bytes(call.inputs[op::CachedDeltaRule::kSlots], call.inputs[op::CachedDeltaRule::kPool]);
}
/// A few slots leave most experts unread.
int64_t byte_correction(const op::ExpertMatmul&, const Instruction& call) {
  const ExpertSizes sizes(call);
  const int64_t each = call.inputs[op::ExpertMatmul::kMatrices].bytes() / sizes.experts;
  return std::min<int64_t>(sizes.slots - sizes.experts, 0) * each;
}
int64_t byte_correction(const op::FusedExpertMatmul& fused, const Instruction& call) {
  return byte_correction(fused.matmul, call);
}
/// It only names the values that are being copied.
int64_t byte_correction(const op::AwaitCopies&, const Instruction& call) {
  int64_t named = 0;
  for (const Operand& value : call.inputs) named += value.bytes();
  return -named;
}
int64_t byte_correction(const op::EmbeddingGrad&, const Instruction& call) {
  const Operand& dtable = call.outputs[0];
  const int64_t touched = call.inputs[0].elements() * size_of(dtable.dtype);
  return dtable.accumulate ? 2 * std::min<int64_t>(touched - dtable.bytes(), 0) : 0;
}
int64_t byte_correction(const op::Update& update, const Instruction& call) {
  int64_t written = 0;
  for (size_t index = 0; index < update.weight_decay.size(); ++index) {
    for (const int input : {op::Update::kWeight, op::Update::kM, op::Update::kV}) {
      if (const Operand& tensor = updated_tensor(call, index)[input]) written += tensor.bytes();
    }
  }
  return written;
}

/// The best time of combine(a, b), for two random square matrices.
template <typename Combine>
double best_seconds(Device& device, const TensorType& type, Combine combine) {
  Graph graph;
  const Value a = graph.input("a", type);
  graph.output("result", combine(a, graph.input("b", type)));
  Runtime runtime(device);
  Executable executable = runtime.load(Plan(device, std::move(graph)));
  HostTensor noise = HostTensor::zeros({DType::f32, type.shape});
  Random(0).fill_normal(noise.as<float>(), 0, 1);
  noise = noise.to(type.dtype);
  for (const char* name : {"a", "b"}) executable.write<std::byte>(name, noise.bytes);

  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 5; ++run) best = std::min(best, executable.profile().front());
  return best;
}

}  // namespace

Cost::Cost(const Instruction& instruction, std::span<const int32_t> positions) {
  int64_t moved = 0;
  for (const auto* operands : {&instruction.inputs, &instruction.outputs}) {
    for (const Operand& operand : *operands) moved += operand ? operand.bytes() * (operand.accumulate ? 2 : 1) : 0;
  }
  instruction.op.visit([&](const auto& kind) {
    if constexpr (requires { whelp::flops(kind, instruction); }) flops = whelp::flops(kind, instruction);
    if constexpr (requires { whelp::flops(kind, instruction, positions); }) {
      flops = whelp::flops(kind, instruction, positions);
    }
    if constexpr (requires { byte_correction(kind, instruction); }) moved += byte_correction(kind, instruction);
  });
  bytes = static_cast<double>(moved);
}

Ceilings::Ceilings(Device& device, DType precision) {
  constexpr int64_t kLargestSide = 8192;
  constexpr double kLongEnough = 0.01;
  double seconds = 0;
  for (int64_t side = 256; side <= kLargestSide && seconds < kLongEnough; side *= 2) {
    seconds = best_seconds(device, {precision, {side, side}}, [](Value a, Value b) { return matmul(a, b); });
    flops_per_second = std::max(flops_per_second, 2 * static_cast<double>(side * side * side) / seconds);
  }
  const TensorType large{DType::f32, {kLargestSide, kLargestSide}};
  bytes_per_second = 3 * static_cast<double>(large.bytes()) / best_seconds(device, large, std::plus{});
}

double Ceilings::floor_seconds(const Cost& cost) const {
  return std::max(cost.flops / flops_per_second, cost.bytes / bytes_per_second);
}

}  // namespace whelp
