#pragma once

#include <functional>
#include <limits>

#include "backends/webgpu/runtime/kernel.h"
#include "backends/webgpu/runtime/tiles.h"

// Each operation has `lower`, which turns an instruction into kernels. It runs while planning too, without addresses,
// to learn how much scratch it takes.

namespace whelp::webgpu {

constexpr int64_t kFloatBytes = 4;

struct Lowering {
  Limits limits;
  /// The tile for large matmuls.
  std::function<Tile()> tile;
  Address scratch_address;

  std::vector<Kernel> kernels;
  int64_t scratch_bytes = 0;

  /// The start of the scratch, so each request overlays the one before. It refuses more than can be bound.
  Slice scratch(int64_t floats);
};

/// Some of the `total` rows, tokens or elements that an instruction's operands each have an equal share of bytes for.
struct Run {
  int64_t first;
  int64_t count;
  int64_t total;

  /// An operand's share. It is empty for an absent operand.
  [[nodiscard]] Slice of(const Operand& operand) const;
};

/// Cuts `total` into the longest runs, up to `longest`, that lie within one piece of every operand. Null is skipped.
std::vector<Run> runs(int64_t total, const std::vector<const Operand*>& operands,
                      int64_t longest = std::numeric_limits<int64_t>::max());

/// Runs of tokens that are whole sequences of this length. The first operand has the longest rows.
std::vector<Run> sequence_runs(int64_t length, const std::vector<const Operand*>& operands,
                               int64_t longest = std::numeric_limits<int64_t>::max());

/// An operand that must be in one piece.
Slice whole(const Operand& operand);

/// From an element on, as if the last piece were full too.
int64_t left_in_piece(const Operand& operand, int64_t element);

/// Binds all of the piece that holds an element, whose place in it becomes the parameter NAME_start.
void bind_piece(Kernel& kernel, const std::string& name, const Operand& operand, int64_t element);

/// Shaders move four floats at a time where rows allow; see shaders/vector.wgsl.
constexpr int64_t lanes_for(int64_t row_length) { return row_length % 4 == 0 ? 4 : 1; }

/// A kernel that gives each row of a run a workgroup, and knows the row's length in `vectors`.
Kernel row_kernel(std::string shader, const Run& rows, int64_t columns);

/// Sets every word that the target touches.
Kernel fill(Slice target, uint32_t word);

/// Of shaders/rope.wgsl, from a table of core/rotation.h.
std::vector<uint32_t> rope_table(const std::vector<uint64_t>& turns);

/// Gives shaders/dropout.wgsl its arguments, for a run of tokens.
void add_dropout(Kernel& kernel, const DropoutSite& site, const Operand& key, const Run& tokens);

void lower(Lowering& out, const op::Zeros&, const Instruction& call);
void lower(Lowering& out, const op::Elementwise& elementwise, const Instruction& call);
void lower(Lowering& out, const op::RowReduce& reduce, const Instruction& call);
void lower(Lowering& out, const op::Add&, const Instruction& call);
void lower(Lowering& out, const op::Dropout& dropout, const Instruction& call);
void lower(Lowering& out, const op::Gelu&, const Instruction& call);
void lower(Lowering& out, const op::GeluGrad&, const Instruction& call);
void lower(Lowering& out, const op::Rotary& rotary, const Instruction& call);
void lower(Lowering& out, const op::RotaryGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::SumRows&, const Instruction& call);
void lower(Lowering& out, const op::Matmul& layout, const Instruction& call);
void lower(Lowering& out, const op::BatchedMatmul& matmul, const Instruction& call);
void lower(Lowering& out, const op::MatmulGelu& fused, const Instruction& call);
void lower(Lowering& out, const op::MatmulGeluGrad& fused, const Instruction& call);
void lower(Lowering& out, const op::Gemv&, const Instruction& call);
void lower(Lowering& out, const op::FusedGemv& fused, const Instruction& call);
void lower(Lowering& out, const op::Sample& sample, const Instruction& call);
void lower(Lowering& out, const op::Embedding&, const Instruction& call);
void lower(Lowering& out, const op::EmbeddingGrad&, const Instruction& call);
void lower(Lowering& out, const op::LayerNorm& norm, const Instruction& call);
void lower(Lowering& out, const op::LayerNormGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::ResidualNorm& fused, const Instruction& call);
void lower(Lowering& out, const op::Attention& attention, const Instruction& call);
void lower(Lowering& out, const op::AttentionGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::CachedAttention& attention, const Instruction& call);
void lower(Lowering& out, const op::Convolution& convolution, const Instruction& call);
void lower(Lowering& out, const op::ConvolutionGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::CachedConvolution& cached, const Instruction& call);
void lower(Lowering& out, const op::DeltaRule& rule, const Instruction& call);
void lower(Lowering& out, const op::DeltaRuleGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::CachedDeltaRule& cached, const Instruction& call);
void lower(Lowering& out, const op::CrossEntropy& loss, const Instruction& call);
void lower(Lowering& out, const op::CrossEntropyGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::CrossEntropyWithGrad& fused, const Instruction& call);
void lower(Lowering& out, const op::GradientClip& clip, const Instruction& call);
void lower(Lowering& out, const op::ScaleInPlace&, const Instruction& call);
void lower(Lowering& out, const op::UpdateLossScale& policy, const Instruction& call);
void lower(Lowering& out, const op::AdamW& adamw, const Instruction& call);
void lower(Lowering& out, const op::Sgd& sgd, const Instruction& call);
void lower(Lowering& out, const op::Adagrad& adagrad, const Instruction& call);
void lower(Lowering& out, const op::Lamb& lamb, const Instruction& call);
void lower(Lowering& out, const op::MuonDirections& muon, const Instruction& call);
void lower(Lowering& out, const op::MuonStep& muon, const Instruction& call);
void lower(Lowering& out, const op::Cast&, const Instruction& call);
void lower(Lowering& out, const op::Rearrange& rearrange, const Instruction& call);
void lower(Lowering& out, const op::HeadMatmul& matmul, const Instruction& call);
void lower(Lowering& out, const op::ReluRotate& rotation, const Instruction& call);
void lower(Lowering& out, const op::ReluRotateGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::ReluGate& gate, const Instruction& call);
void lower(Lowering& out, const op::ReluGateGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::LinearAttention& attention, const Instruction& call);
void lower(Lowering& out, const op::LinearAttentionGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::KeyValueSums& sums, const Instruction& call);
void lower(Lowering& out, const op::ForgetState& forget, const Instruction& call);
void lower(Lowering& out, const op::PackState& pack, const Instruction& call);
void lower(Lowering& out, const op::UnpackState& unpack, const Instruction& call);
void lower(Lowering& out, const op::RecurrentStep& step, const Instruction& call);
void lower(Lowering& out, const op::NeuronDots& matmul, const Instruction& call);
void lower(Lowering& out, const op::NeuronSum& sum, const Instruction& call);
void lower(Lowering& out, const op::Route& route, const Instruction& call);
void lower(Lowering& out, const op::RouteGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::ExpertMatmul& matmul, const Instruction& call);
void lower(Lowering& out, const op::ExpertMatricesGrad& grad, const Instruction& call);
void lower(Lowering& out, const op::ExpertSwiGlu&, const Instruction& call);
void lower(Lowering& out, const op::ExpertSwiGluGrad&, const Instruction& call);
void lower(Lowering& out, const op::Quantize& quantize, const Instruction& call);
void lower(Lowering& out, const op::QuantizeWeights& quantize, const Instruction& call);
void lower(Lowering& out, const op::Dequantize& dequantize, const Instruction& call);
void lower(Lowering& out, const op::UnpackCodes& unpack, const Instruction& call);
void lower(Lowering& out, const op::IntegerMatmul& matmul, const Instruction& call);
void lower(Lowering& out, const op::DequantizeBlocks&, const Instruction& call);
void lower(Lowering& out, const op::QuantizedMatmul& matmul, const Instruction& call);

}  // namespace whelp::webgpu
