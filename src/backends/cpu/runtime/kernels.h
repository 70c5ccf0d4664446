#pragma once

#include "backends/cpu/runtime/memory.h"

namespace whelp::cpu {

struct PanelRoutines;
struct PairRoutines;
struct NeuronRoutines;
struct IntegerRoutines;
struct BlockRoutines;
struct DecodingRoutines;
struct RecurrentRoutines;

/// What a device's kernels run on.
struct Machine {
  const Routines* simd;
  const PanelRoutines* panels;
  /// Null on most chips.
  const PairRoutines* pairs;
  const NeuronRoutines* neurons;
  const IntegerRoutines* integers;
  const BlockRoutines* blocks;
  const DecodingRoutines* decoding;
  const RecurrentRoutines* recurrent;
  int threads;
  /// Matmuls in bf16 go to oneDNN as they are, instead of being widened.
  bool native_bf16;
};

using Kernel = HostDevice::Kernel;

// `plan` is the instruction without its addresses; the kernel is called with them.
Kernel prepare(const op::Zeros&, const Instruction& plan, Machine machine);
Kernel prepare(const op::Elementwise& elementwise, const Instruction& plan, Machine machine);
Kernel prepare(const op::RowReduce& reduce, const Instruction& plan, Machine machine);
Kernel prepare(const op::Add&, const Instruction& plan, Machine machine);
Kernel prepare(const op::Dropout& dropout, const Instruction& plan, Machine machine);
Kernel prepare(const op::Gelu&, const Instruction& plan, Machine machine);
Kernel prepare(const op::GeluGrad&, const Instruction& plan, Machine machine);
Kernel prepare(const op::Rotary& rotary, const Instruction& plan, Machine machine);
Kernel prepare(const op::RotaryGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::SumRows&, const Instruction& plan, Machine machine);
Kernel prepare(const op::Matmul& matmul, const Instruction& plan, Machine machine);
Kernel prepare(const op::BatchedMatmul& batched, const Instruction& plan, Machine machine);
Kernel prepare(const op::MatmulGelu& fused, const Instruction& plan, Machine machine);
Kernel prepare(const op::MatmulGeluGrad& fused, const Instruction& plan, Machine machine);
Kernel prepare(const op::Embedding&, const Instruction& plan, Machine machine);
Kernel prepare(const op::EmbeddingGrad&, const Instruction& plan, Machine machine);
Kernel prepare(const op::LayerNorm& norm, const Instruction& plan, Machine machine);
Kernel prepare(const op::LayerNormGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::ResidualNorm& fused, const Instruction& plan, Machine machine);
Kernel prepare(const op::ResidualNormGrad& fused, const Instruction& plan, Machine machine);
Kernel prepare(const op::Attention& attention, const Instruction& plan, Machine machine);
Kernel prepare(const op::AttentionGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::CachedAttention& attention, const Instruction& plan, Machine machine);
Kernel prepare(const op::Convolution& convolution, const Instruction& plan, Machine machine);
Kernel prepare(const op::ConvolutionGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::CachedConvolution& cached, const Instruction& plan, Machine machine);
Kernel prepare(const op::DeltaRule& rule, const Instruction& plan, Machine machine);
Kernel prepare(const op::DeltaRuleGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::CachedDeltaRule& cached, const Instruction& plan, Machine machine);
Kernel prepare(const op::CrossEntropy& loss, const Instruction& plan, Machine machine);
Kernel prepare(const op::CrossEntropyGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::CrossEntropyWithGrad& fused, const Instruction& plan, Machine machine);
Kernel prepare(const op::GradientClip& clip, const Instruction& plan, Machine machine);
Kernel prepare(const op::ScaleInPlace&, const Instruction& plan, Machine machine);
Kernel prepare(const op::UpdateLossScale& policy, const Instruction& plan, Machine machine);
Kernel prepare(const op::AdamW& adamw, const Instruction& plan, Machine machine);
Kernel prepare(const op::Sgd& sgd, const Instruction& plan, Machine machine);
Kernel prepare(const op::Adagrad& adagrad, const Instruction& plan, Machine machine);
Kernel prepare(const op::Lamb& lamb, const Instruction& plan, Machine machine);
Kernel prepare(const op::MuonDirections& muon, const Instruction& plan, Machine machine);
Kernel prepare(const op::MuonStep& muon, const Instruction& plan, Machine machine);
Kernel prepare(const op::Cast&, const Instruction& plan, Machine machine);
Kernel prepare(const op::Rearrange& rearrange, const Instruction& plan, Machine machine);
Kernel prepare(const op::HeadMatmul& matmul, const Instruction& plan, Machine machine);
Kernel prepare(const op::ReluRotate& rotation, const Instruction& plan, Machine machine);
Kernel prepare(const op::ReluRotateGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::ReluGate& gate, const Instruction& plan, Machine machine);
Kernel prepare(const op::ReluGateGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::LinearAttention& attention, const Instruction& plan, Machine machine);
Kernel prepare(const op::LinearAttentionGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::KeyValueSums& sums, const Instruction& plan, Machine machine);
Kernel prepare(const op::ForgetState& forget, const Instruction& plan, Machine machine);
Kernel prepare(const op::PackState& pack, const Instruction& plan, Machine machine);
Kernel prepare(const op::UnpackState& unpack, const Instruction& plan, Machine machine);
Kernel prepare(const op::RecurrentStep& step, const Instruction& plan, Machine machine);
Kernel prepare(const op::NeuronDots& dots, const Instruction& plan, Machine machine);
Kernel prepare(const op::NeuronSum& sum, const Instruction& plan, Machine machine);
Kernel prepare(const op::Route& route, const Instruction& plan, Machine machine);
Kernel prepare(const op::RouteGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::ExpertMatmul& matmul, const Instruction& plan, Machine machine);
Kernel prepare(const op::ExpertMatricesGrad& grad, const Instruction& plan, Machine machine);
Kernel prepare(const op::ExpertSwiGlu&, const Instruction& plan, Machine machine);
Kernel prepare(const op::ExpertSwiGluGrad&, const Instruction& plan, Machine machine);
Kernel prepare(const op::Quantize& quantize, const Instruction& plan, Machine machine);
Kernel prepare(const op::QuantizeWeights& quantize, const Instruction& plan, Machine machine);
Kernel prepare(const op::Dequantize& dequantize, const Instruction& plan, Machine machine);
Kernel prepare(const op::UnpackCodes& unpack, const Instruction& plan, Machine machine);
Kernel prepare(const op::IntegerMatmul& matmul, const Instruction& plan, Machine machine);
Kernel prepare(const op::DequantizeBlocks&, const Instruction& plan, Machine machine);
Kernel prepare(const op::QuantizedMatmul& matmul, const Instruction& plan, Machine machine);
Kernel prepare(const op::Gemv&, const Instruction& plan, Machine machine);
Kernel prepare(const op::FusedGemv& fused, const Instruction& plan, Machine machine);
Kernel prepare(const op::Sample& sample, const Instruction& plan, Machine machine);

}  // namespace whelp::cpu
