#pragma once

#include "backends/cuda/runtime/resources.h"
#include "device/device.h"

// Each operation has `compile`, and `scratch_bytes` if it needs any.

namespace whelp::cuda {

class Cublas;
class CudnnAttention;

/// What kernels know of their device.
struct Context {
  DeviceOptions options;
  std::string name;
  int multiprocessors;
  int shared_bytes_per_multiprocessor;
  /// A kernel may start while the one before it still runs; see overlap.cuh.
  bool overlaps_kernels;
  /// The kernels of hopper/ may run.
  bool is_hopper;
  cudaStream_t stream;
  Tuning& tuning;
  Cublas& cublas;
  CudnnAttention& cudnn;
};

Launch compile(Context& context, const op::Zeros&, const Instruction& call);
Launch compile(Context& context, const op::RowReduce& reduce, const Instruction& call);
Launch compile(Context& context, const op::Add&, const Instruction& call);
Launch compile(Context& context, const op::Dropout& dropout, const Instruction& call);
Launch compile(Context& context, const op::Gelu&, const Instruction& call);
Launch compile(Context& context, const op::GeluGrad&, const Instruction& call);
Launch compile(Context& context, const op::SumRows&, const Instruction& call);
Launch compile(Context& context, const op::Matmul& matmul, const Instruction& call);
Launch compile(Context& context, const op::BatchedMatmul& matmul, const Instruction& call);
Launch compile(Context& context, const op::MatmulGelu& fused, const Instruction& call);
Launch compile(Context& context, const op::MatmulGeluGrad& fused, const Instruction& call);
Launch compile(Context& context, const op::Gemv&, const Instruction& call);
Launch compile(Context& context, const op::FusedGemv& fused, const Instruction& call);
Launch compile(Context& context, const op::Sample& sample, const Instruction& call);
Launch compile(Context& context, const op::Embedding&, const Instruction& call);
Launch compile(Context& context, const op::EmbeddingGrad&, const Instruction& call);
Launch compile(Context& context, const op::LayerNorm& norm, const Instruction& call);
Launch compile(Context& context, const op::LayerNormGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::ResidualNorm& fused, const Instruction& call);
Launch compile(Context& context, const op::ResidualNormGrad& fused, const Instruction& call);
Launch compile(Context& context, const op::Attention& attention, const Instruction& call);
Launch compile(Context& context, const op::AttentionGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::AttentionGradWithSums& fused, const Instruction& call);
Launch compile(Context& context, const op::CachedAttention& attention, const Instruction& call);
Launch compile(Context& context, const op::Convolution& convolution, const Instruction& call);
Launch compile(Context& context, const op::ConvolutionGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::CachedConvolution& cached, const Instruction& call);
Launch compile(Context& context, const op::DeltaRule& rule, const Instruction& call);
Launch compile(Context& context, const op::DeltaRuleGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::CachedDeltaRule& cached, const Instruction& call);
Launch compile(Context& context, const op::GatedNorm& norm, const Instruction& call);
Launch compile(Context& context, const op::GatedNormGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::CrossEntropy& loss, const Instruction& call);
Launch compile(Context& context, const op::CrossEntropyGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::CrossEntropyWithGrad& fused, const Instruction& call);
Launch compile(Context& context, const op::GradientClip& clip, const Instruction& call);
Launch compile(Context& context, const op::ScaleInPlace&, const Instruction& call);
Launch compile(Context& context, const op::UpdateLossScale& policy, const Instruction& call);
Launch compile(Context& context, const op::AdamW& adamw, const Instruction& call);
Launch compile(Context& context, const op::Sgd& sgd, const Instruction& call);
Launch compile(Context& context, const op::Adagrad& adagrad, const Instruction& call);
Launch compile(Context& context, const op::Lamb& lamb, const Instruction& call);
Launch compile(Context& context, const op::MuonDirections& muon, const Instruction& call);
Launch compile(Context& context, const op::MuonStep& muon, const Instruction& call);
Launch compile(Context& context, const op::ToFp8&, const Instruction& call);
Launch compile(Context& context, const op::FromFp8&, const Instruction& call);
Launch compile(Context& context, const op::TransposeFp8&, const Instruction& call);
Launch compile(Context& context, const op::MapToFp8& map, const Instruction& call);
Launch compile(Context& context, const op::ResidualNormToFp8& fused, const Instruction& call);
Launch compile(Context& context, const op::ResidualNormGradToFp8& fused, const Instruction& call);
Launch compile(Context& context, const op::Fp8Matmul&, const Instruction& call);
Launch compile(Context& context, const op::Fp8MatmulToFp8&, const Instruction& call);
Launch compile(Context& context, const op::AdvanceFp8Scalings& advance, const Instruction& call);
Launch compile(Context& context, const op::Rotary& rotary, const Instruction& call);
Launch compile(Context& context, const op::RotaryGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::SwiGlu&, const Instruction& call);
Launch compile(Context& context, const op::SwiGluGrad&, const Instruction& call);
Launch compile(Context& context, const op::QkRotary& rotary, const Instruction& call);
Launch compile(Context& context, const op::QkRotaryGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::LoraUp& up, const Instruction& call);
Launch compile(Context& context, const op::LoraUpGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::LoraSwiGlu& fused, const Instruction& call);
Launch compile(Context& context, const op::LoraSwiGluGrad& fused, const Instruction& call);
Launch compile(Context& context, const op::MatmulSwiGlu&, const Instruction& call);
Launch compile(Context& context, const op::MatmulSwiGluGrad&, const Instruction& call);
Launch compile(Context& context, const op::Route& route, const Instruction& call);
Launch compile(Context& context, const op::RouteGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::ExpertMatmul& matmul, const Instruction& call);
Launch compile(Context& context, const op::FusedExpertMatmul& fused, const Instruction& call);
Launch compile(Context& context, const op::ExpertMatricesGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::ExpertSwiGlu&, const Instruction& call);
Launch compile(Context& context, const op::ExpertSwiGluGrad&, const Instruction& call);
Launch compile(Context& context, const op::Cast&, const Instruction& call);
Launch compile(Context& context, const op::Rearrange& rearrange, const Instruction& call);
Launch compile(Context& context, const op::HeadMatmul& matmul, const Instruction& call);
Launch compile(Context& context, const op::ReluRotate& rotation, const Instruction& call);
Launch compile(Context& context, const op::ReluRotateGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::ReluGate& gate, const Instruction& call);
Launch compile(Context& context, const op::ReluGateGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::ProjectedRotate& fused, const Instruction& call);
Launch compile(Context& context, const op::ProjectedGate& fused, const Instruction& call);
Launch compile(Context& context, const op::ProjectedGateGrad& fused, const Instruction& call);
Launch compile(Context& context, const op::ProjectedAttentionGrad& fused, const Instruction& call);
Launch compile(Context& context, const op::NeuronDots& dots, const Instruction& call);
Launch compile(Context& context, const op::NeuronSum& sum, const Instruction& call);
Launch compile(Context& context, const op::LinearAttention& attention, const Instruction& call);
Launch compile(Context& context, const op::LinearAttentionGrad& grad, const Instruction& call);
Launch compile(Context& context, const op::KeyValueSums& sums, const Instruction& call);
Launch compile(Context& context, const op::ForgetState& forget, const Instruction& call);
Launch compile(Context& context, const op::PackState& pack, const Instruction& call);
Launch compile(Context& context, const op::UnpackState& unpack, const Instruction& call);
Launch compile(Context& context, const op::RecurrentStep& step, const Instruction& call);
Launch compile(Context& context, const op::Quantize& quantize, const Instruction& call);
Launch compile(Context& context, const op::QuantizeWeights& quantize, const Instruction& call);
Launch compile(Context& context, const op::Dequantize& dequantize, const Instruction& call);
Launch compile(Context& context, const op::UnpackCodes& unpack, const Instruction& call);
Launch compile(Context& context, const op::DequantizedMatmul& fused, const Instruction& call);
Launch compile(Context& context, const op::IntegerMatmul& matmul, const Instruction& call);
Launch compile(Context& context, const op::DequantizeBlocks&, const Instruction& call);
Launch compile(Context& context, const op::QuantizedMatmul& matmul, const Instruction& call);

int64_t scratch_bytes(Context& context, const op::SumRows&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::Matmul&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::MatmulGelu&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::MatmulGeluGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::EmbeddingGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LayerNormGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::ResidualNormGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::Attention& attention, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::AttentionGrad& grad, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::AttentionGradWithSums& fused, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::ConvolutionGrad& grad, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::DeltaRule& rule, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::DeltaRuleGrad& grad, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::CachedDeltaRule& cached, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::GatedNormGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::GradientClip&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::Update& update, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::BatchedMatmul&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::Fp8Matmul&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::MapToFp8&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::ResidualNormGradToFp8&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::Fp8MatmulToFp8&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::QkRotaryGrad& grad, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LoraUp& up, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LoraUpGrad& grad, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LoraSwiGlu&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LoraSwiGluGrad& fused, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::MatmulSwiGlu&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::MatmulSwiGluGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::ExpertMatmul& matmul, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::FusedExpertMatmul& fused, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::ProjectedRotate& fused, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::ProjectedAttentionGrad& fused, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::HeadMatmul&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LinearAttention&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::LinearAttentionGrad&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::KeyValueSums&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::RecurrentStep& step, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::NeuronSum&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::DequantizedMatmul&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::QuantizeWeights&, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::QuantizedMatmul& matmul, const Instruction& call);
int64_t scratch_bytes(Context& context, const op::FusedGemv& fused, const Instruction& call);

}  // namespace whelp::cuda
