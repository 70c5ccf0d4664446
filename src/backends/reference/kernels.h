#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/host_tensor.h"
#include "device/host_device.h"

// The oracle: each operation as plain loops over doubles.

namespace whelp::reference {

/// A copy of an operand, seen as a matrix.
struct Array {
  explicit Array(const Operand& operand)
      : rows(operand.rows()), columns(operand.columns()), values(operand ? operand.elements() : 0) {}
  Array(int64_t row_count, int64_t column_count) : rows(row_count), columns(column_count), values(rows * columns) {}

  explicit operator bool() const { return !values.empty(); }
  [[nodiscard]] int64_t size() const { return std::ssize(values); }
  double& operator[](int64_t index) { return values.at(index); }
  double operator[](int64_t index) const { return values.at(index); }
  double& operator()(int64_t row, int64_t column) { return values.at(row * columns + column); }
  double operator()(int64_t row, int64_t column) const { return values.at(row * columns + column); }

  int64_t rows;
  int64_t columns;
  std::vector<double> values;
};

inline Array load(const Operand& operand) {
  Array array(operand);
  convert(host_pointer(operand.address()), operand.dtype, array.values.data(), DType::f64, array.size());
  return array;
}

/// Does nothing for an absent operand.
inline void store(Array array, const Operand& operand) {
  if (!operand) return;
  if (operand.accumulate) std::ranges::transform(array.values, load(operand).values, array.values.begin(), std::plus{});
  convert(array.values.data(), DType::f64, host_pointer(operand.address()), operand.dtype, array.size());
}

/// What dropout multiplies an element by.
inline double dropout_factor(const DropoutSite& site, const Operand& key, int64_t token, int head, int64_t column) {
  if (!site.active()) return 1;
  const DropoutRow mask = site.row(*reinterpret_cast<const DropoutKey*>(host_pointer(key.address())), token, head);
  return mask.keeps(column) ? site.scale() : 0;
}

float largest_magnitude(std::span<const double> values);
/// 1 without scales.
double scale_of_row(const Array& scales, int64_t row, int64_t rows);
/// Floats for 0 bits, and else the codes of packed rows.
Array load_matrix(const Operand& matrix, int bits, int64_t columns);

void run(const op::Zeros&, const Instruction& call);
void run(const op::Elementwise& elementwise, const Instruction& call);
void run(const op::RowReduce& reduce, const Instruction& call);
void run(const op::Add&, const Instruction& call);
void run(const op::Dropout& dropout, const Instruction& call);
void run(const op::Gelu&, const Instruction& call);
void run(const op::GeluGrad&, const Instruction& call);
void run(const op::SumRows&, const Instruction& call);
void run(const op::Matmul& matmul, const Instruction& call);
void run(const op::BatchedMatmul& matmul, const Instruction& call);
void run(const op::Gemv&, const Instruction& call);
void run(const op::Sample& sample, const Instruction& call);
void run(const op::Embedding&, const Instruction& call);
void run(const op::EmbeddingGrad&, const Instruction& call);
void run(const op::LayerNorm& norm, const Instruction& call);
void run(const op::LayerNormGrad& grad, const Instruction& call);
void run(const op::Attention& attention, const Instruction& call);
void run(const op::AttentionGrad& grad, const Instruction& call);
void run(const op::CachedAttention& attention, const Instruction& call);
void run(const op::Convolution& convolution, const Instruction& call);
void run(const op::ConvolutionGrad& grad, const Instruction& call);
void run(const op::CachedConvolution& cached, const Instruction& call);
void run(const op::DeltaRule& rule, const Instruction& call);
void run(const op::DeltaRuleGrad& grad, const Instruction& call);
void run(const op::CachedDeltaRule& cached, const Instruction& call);
void run(const op::GatedNorm& norm, const Instruction& call);
void run(const op::GatedNormGrad& grad, const Instruction& call);
void run(const op::CrossEntropy& loss, const Instruction& call);
void run(const op::CrossEntropyGrad& grad, const Instruction& call);
void run(const op::GradientClip& clip, const Instruction& call);
void run(const op::ScaleInPlace&, const Instruction& call);
void run(const op::UpdateLossScale& policy, const Instruction& call);
void run(const op::AdamW& adamw, const Instruction& call);
void run(const op::Sgd& sgd, const Instruction& call);
void run(const op::Adagrad& adagrad, const Instruction& call);
void run(const op::Lamb& lamb, const Instruction& call);
void run(const op::MuonDirections& muon, const Instruction& call);
void run(const op::MuonStep& muon, const Instruction& call);
void run(const op::ToFp8&, const Instruction& call);
void run(const op::FromFp8&, const Instruction& call);
void run(const op::TransposeFp8&, const Instruction& call);
void run(const op::Fp8Matmul&, const Instruction& call);
void run(const op::AdvanceFp8Scalings& advance, const Instruction& call);
void run(const op::Rotary& rotary, const Instruction& call);
void run(const op::RotaryGrad& grad, const Instruction& call);
void run(const op::SwiGlu&, const Instruction& call);
void run(const op::SwiGluGrad&, const Instruction& call);
void run(const op::QkRotary& rotary, const Instruction& call);
void run(const op::QkRotaryGrad& grad, const Instruction& call);
void run(const op::LoraUp& up, const Instruction& call);
void run(const op::LoraUpGrad& grad, const Instruction& call);
void run(const op::Cast&, const Instruction& call);
void run(const op::Rearrange& rearrange, const Instruction& call);
void run(const op::HeadMatmul& matmul, const Instruction& call);
void run(const op::ReluRotate& rotation, const Instruction& call);
void run(const op::ReluRotateGrad& grad, const Instruction& call);
void run(const op::ReluGate& gate, const Instruction& call);
void run(const op::ReluGateGrad& grad, const Instruction& call);
void run(const op::NeuronDots& dots, const Instruction& call);
void run(const op::NeuronSum& sum, const Instruction& call);
void run(const op::LinearAttention& attention, const Instruction& call);
void run(const op::LinearAttentionGrad& grad, const Instruction& call);
void run(const op::KeyValueSums& sums, const Instruction& call);
void run(const op::ForgetState& forget, const Instruction& call);
void run(const op::PackState& pack, const Instruction& call);
void run(const op::UnpackState& unpack, const Instruction& call);
void run(const op::RecurrentStep& step, const Instruction& call);
void run(const op::Route& route, const Instruction& call);
void run(const op::RouteGrad& grad, const Instruction& call);
void run(const op::ExpertMatmul& matmul, const Instruction& call);
void run(const op::ExpertMatricesGrad& grad, const Instruction& call);
void run(const op::ExpertSwiGlu&, const Instruction& call);
void run(const op::ExpertSwiGluGrad&, const Instruction& call);
void run(const op::Quantize& quantize, const Instruction& call);
void run(const op::QuantizeWeights& quantize, const Instruction& call);
void run(const op::Dequantize& dequantize, const Instruction& call);
void run(const op::UnpackCodes& unpack, const Instruction& call);
void run(const op::IntegerMatmul& matmul, const Instruction& call);
void run(const op::DequantizeBlocks&, const Instruction& call);
void run(const op::QuantizedMatmul& matmul, const Instruction& call);

}  // namespace whelp::reference
