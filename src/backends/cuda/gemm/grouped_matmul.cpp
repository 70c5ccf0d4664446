#include <utility>

#include "backends/cuda/experts/problem.h"
#include "backends/cuda/hopper/experts.h"
#include "backends/cuda/mma/experts.h"
#include "backends/cuda/runtime/scratch.h"

// Chooses the kernels of a grouped matmul. Only Hopper's have SwiGLU as an epilogue; after the others it is a pass.

namespace whelp::cuda {
namespace {

using Op = op::FusedExpertMatmul;

/// With fewer columns or rows, the portable kernels' smaller tiles are faster than Hopper's.
constexpr int kFewestForHopper = 72;

enum class Kernels : uint8_t { gemv, cuda_cores, mma, hopper };

/// The kernels of one instruction, and their places in its scratch.
class Lowering {
 public:
  Lowering(Context& context, const Op& fused, const Instruction& call)
      : context_(context), fused_(fused), call_(call), problem_(problem_of(fused, call)), kernels_(fastest()) {
    const int64_t slots = problem_.routes.slot_count;
    if (kernels_ != Kernels::gemv) {
      tiles_ = scratch_.reserve({DType::i32, {problem_.most_tiles(), sizeof(SlotTile) / sizeof(int32_t)}});
    }
    if (fused.thin_factor != 1) scaled_low_rank_ = scratch_.reserve(call.inputs[Op::kLowRank]);
    if (has_epilogue() && fused.finish == Op::Finish::swiglu_grad) {
      partial_sums_ = scratch_.reserve({DType::f32, {hopper::tiles_across(problem_), slots}});
    }
    if (fused.finish == Op::Finish::swiglu) product_ = call.outputs[Op::kSecond];
    if (is_final()) product_ = call.outputs[Op::kY];
    if (!product_ && !has_epilogue()) product_ = scratch_.reserve({problem_.dtype, {slots, problem_.n}});
  }

  [[nodiscard]] int64_t scratch_bytes() const { return scratch_.bytes(); }

  [[nodiscard]] Launch launch() const {
    GroupedMatmul problem = problem_;
    problem.tiles = pointer<SlotTile>(tiles_);
    problem.y = pointer(product_);
    problem.accumulate = product_.accumulate;
    std::vector<Launch> launches;
    if (tiles_) launches.push_back(cut_into_tiles(problem));
    if (scaled_low_rank_) {
      problem.lora.x.start = pointer(scaled_low_rank_);
      launches.push_back(scale_into(call_.inputs[Op::kLowRank], fused_.thin_factor, problem.lora.x.start));
    }
    launches.push_back(has_epilogue() ? with_epilogue(problem) : in_order({multiply(problem), pass()}));
    return in_order(std::move(launches));
  }

 private:
  static GroupedMatmul problem_of(const Op& fused, const Instruction& call) {
    using Matmul = op::ExpertMatmul;
    const Routes routes(call);
    const Operand& x = call.inputs[Matmul::kX];
    const Operand& matrices = call.inputs[Matmul::kMatrices];
    return {.dtype = x.dtype,
            .routes = routes,
            .first = {{x, routes, fused.matmul.tokens == op::TokenSide::input}, pointer(matrices)},
            .lora = {{call.inputs[Op::kLowRank], routes, false}, pointer(call.inputs[Op::kThinMatrices])},
            .scales = pointer<float>(call.inputs[Matmul::kScales]),
            .blocks = is_blocks(matrices.dtype) ? BlockMatrix(matrices) : BlockMatrix(),
            .transposed = fused.matmul.transposed,
            .factor = fused.matmul.factor,
            .n = static_cast<int>(fused.matmul.transposed ? matrices.columns() : matrices.rows() / routes.experts)};
  }

  /// Whether the product is the result.
  [[nodiscard]] bool is_final() const {
    return fused_.finish == Op::Finish::none && fused_.matmul.tokens != op::TokenSide::output;
  }

  [[nodiscard]] Kernels fastest() const {
    const GroupedMatmul& p = problem_;
    if (!p.is_aligned()) return Kernels::cuda_cores;
    if (!p.transposed && p.routes.slot_count <= p.routes.experts) return Kernels::gemv;
    if (size_of(p.dtype) != 2) return Kernels::cuda_cores;
    const bool is_bare = is_float(call_.inputs[op::ExpertMatmul::kMatrices].dtype) && p.factor == 1 &&
                         !(is_final() && call_.outputs[Op::kY].accumulate);
    return context_.is_hopper && p.dtype == DType::bf16 && p.n >= kFewestForHopper && is_bare ? Kernels::hopper
                                                                                              : Kernels::mma;
  }

  [[nodiscard]] bool has_epilogue() const {
    if (kernels_ != Kernels::hopper) return false;
    return problem_.transposed ? fused_.finish == Op::Finish::swiglu_grad
                               : fused_.finish == Op::Finish::swiglu && problem_.n % 16 == 0;
  }

  [[nodiscard]] Launch multiply(const GroupedMatmul& problem) const {
    if (kernels_ == Kernels::gemv) return grouped_gemv(context_, problem);
    if (kernels_ == Kernels::hopper) return hopper::grouped_matmul(context_, problem);
    return kernels_ == Kernels::mma ? mma::grouped_matmul(problem) : grouped_matmul_on_cuda_cores(problem);
  }

  /// From the product to the outputs.
  [[nodiscard]] Launch pass() const {
    if (is_final()) return {};
    const Operand& y = call_.outputs[Op::kY];
    if (fused_.finish == Op::Finish::none) return sum_over_slots(context_, problem_.routes, pointer(product_), y);
    std::vector<Operand> inputs(call_.inputs.begin(), call_.inputs.begin() + op::Routes::kInputs);
    if (fused_.finish == Op::Finish::swiglu) {
      inputs.insert(inputs.end(), {product_, call_.inputs[Op::kWeights]});
      return compile(context_, op::ExpertSwiGlu{}, {op::ExpertSwiGlu{}, inputs, {y}});
    }
    inputs.insert(inputs.end(), {call_.inputs[Op::kGateUp], call_.inputs[Op::kWeights], product_});
    return compile(context_, op::ExpertSwiGluGrad{}, {op::ExpertSwiGluGrad{}, inputs, call_.outputs});
  }

  [[nodiscard]] Launch with_epilogue(GroupedMatmul problem) const {
    const float* const weights = pointer<float>(call_.inputs[Op::kWeights]);
    std::byte* const y = pointer(call_.outputs[Op::kY]);
    if (fused_.finish == Op::Finish::swiglu) return hopper::grouped_swiglu(context_, problem, weights, y);
    problem.y = y;
    auto* const partial_sums = pointer<float>(partial_sums_);
    return in_order(
        {hopper::grouped_swiglu_grad(context_, problem, weights, pointer(call_.inputs[Op::kGateUp]), partial_sums),
         sum_for_choices(problem.routes, partial_sums, static_cast<int>(partial_sums_.rows()),
                         call_.outputs[Op::kSecond])});
  }

  Context& context_;
  const Op& fused_;
  const Instruction& call_;
  GroupedMatmul problem_;
  Kernels kernels_;
  Scratch scratch_{call_};
  Operand tiles_, scaled_low_rank_, partial_sums_, product_;
};

Instruction as_fused(Instruction call) {
  call.inputs.resize(Op::kGateUp + 1);
  call.outputs.resize(Op::kSecond + 1);
  return call;
}

}  // namespace

int64_t scratch_bytes(Context& context, const op::FusedExpertMatmul& fused, const Instruction& call) {
  return Lowering(context, fused, call).scratch_bytes();
}

Launch compile(Context& context, const op::FusedExpertMatmul& fused, const Instruction& call) {
  return Lowering(context, fused, call).launch();
}

int64_t scratch_bytes(Context& context, const op::ExpertMatmul& matmul, const Instruction& call) {
  return scratch_bytes(context, Op{matmul}, as_fused(call));
}

Launch compile(Context& context, const op::ExpertMatmul& matmul, const Instruction& call) {
  return compile(context, Op{matmul}, as_fused(call));
}

Launch compile(Context& context, const op::ExpertMatricesGrad& grad, const Instruction& call) {
  using Grad = op::ExpertMatricesGrad;
  const Routes routes(call);
  const Operand& result = call.outputs[0];
  const GroupedOuterProducts p{.dtype = call.inputs[Grad::kX].dtype,
                               .routes = routes,
                               .dy = {call.inputs[Grad::kDy], routes, grad.matmul.tokens == op::TokenSide::output},
                               .x = {call.inputs[Grad::kX], routes, grad.matmul.tokens == op::TokenSide::input},
                               .factor = grad.matmul.factor,
                               .result = pointer<float>(result),
                               .accumulate = result.accumulate};
  if (size_of(p.dtype) != 2 || p.dy.columns % 8 != 0 || p.x.columns % 8 != 0) return outer_products_on_cuda_cores(p);
  const bool is_wide = std::min(p.dy.columns, p.x.columns) >= kFewestForHopper;
  return context.is_hopper && p.dtype == DType::bf16 && is_wide ? hopper::outer_products(context, p)
                                                                : mma::outer_products(p);
}

}  // namespace whelp::cuda
