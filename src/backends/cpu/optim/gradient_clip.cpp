#include <cmath>
#include <limits>
#include <ranges>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/runtime/tensor_list.h"

// Clipping is memory-bound: one pass measures the gradients, and another scales them.

namespace whelp::cpu {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

TensorList inputs_from(int first, const Instruction& plan, Machine machine) {
  std::vector<int64_t> sizes;
  for (const Operand& tensor : plan.inputs | std::views::drop(first)) sizes.push_back(tensor.elements());
  return {sizes, machine.threads, 1};
}

/// The least number that rounds to infinity.
double overflow_threshold(DType dtype) {
  switch (dtype) {
    case DType::f16: return 0x1.ffep15;
    case DType::bf16: return 0x1.ffp127;
    case DType::f32: return 0x1.ffffffp127;
    default: return kInfinity;
  }
}

double load_number(const Operand& operand) {
  return operand.dtype == DType::f64 ? *data<double>(operand) : *data<float>(operand);
}

void store_number(double value, const Operand& operand) {
  if (operand.dtype == DType::f64) {
    *data<double>(operand) = value;
  } else {
    *data<float>(operand) = static_cast<float>(value);
  }
}

/// A piece of a tensor in f32: where it lies if it is f32, and otherwise a copy.
class F32Piece {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the copy is written before it is read
  F32Piece(const Routines& simd, const Operand& tensor, Range piece) {
    if (tensor.dtype == DType::f32) {
      values_ = data<float>(tensor) + piece.begin;
    } else {
      simd.widen(tensor.dtype)(Matrix(tensor).element(piece.begin), copy_.data(), piece.size());
    }
  }

  [[nodiscard]] const float* values() const { return values_ != nullptr ? values_ : copy_.data(); }

 private:
  const float* values_ = nullptr;
  std::array<float, TensorList::kPiece> copy_;
};

/// Of factor · piece. It is infinite if one of those numbers is too large for the tensor's type.
double sum_of_squares(const Routines& simd, const Operand& tensor, Range piece, double factor) {
  if (tensor.dtype == DType::f64) return simd.squares_f64(data<double>(tensor) + piece.begin, factor, piece.size());
  const auto [squares, largest] = simd.measure(F32Piece(simd, tensor, piece).values(), piece.size());
  return largest * factor < overflow_threshold(tensor.dtype) ? squares * factor * factor : kInfinity;
}

}  // namespace

Kernel prepare(const op::GradientClip& clip, const Instruction& plan, Machine machine) {
  using Op = op::GradientClip;
  const TensorList gradients = inputs_from(Op::kFirstGradient, plan, machine);
  Scratch scratch;
  const PartSums sums(scratch, gradients.parts(), 1);

  const auto run = [=](const Instruction& call) {
    const double unscale = call.inputs[Op::kLossScale] ? 1 / load_number(call.inputs[Op::kLossScale]) : 1;
    sums.clear(call);
    gradients.for_each_piece([&](int part, size_t index, Range piece) {
      *sums.of(call, part) += sum_of_squares(*machine.simd, call.inputs[Op::kFirstGradient + index], piece, unscale);
    });
    const double squares = *sums.totals(call);
    const bool is_finite = unscale > 0 && squares < overflow_threshold(call.outputs[Op::kNorm].dtype);
    const double norm = is_finite ? std::sqrt(squares) : kInfinity;
    const bool is_clipped = clip.max_norm > 0 && is_finite && norm > clip.max_norm;
    store_number(unscale * (is_clipped ? clip.max_norm / (norm + 1e-6) : 1), call.outputs[Op::kFactor]);
    store_number(norm, call.outputs[Op::kNorm]);
    store_number(is_finite ? 0 : 1, call.outputs[Op::kFoundInf]);
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::ScaleInPlace&, const Instruction& plan, Machine machine) {
  using Op = op::ScaleInPlace;
  const TensorList tensors = inputs_from(Op::kFirstTensor, plan, machine);
  return {[=](const Instruction& call) {
    const Routines& simd = *machine.simd;
    const double factor = load_number(call.inputs[Op::kFactor]);
    if (factor == 1) return;
    tensors.for_each_piece([&](int, size_t index, Range piece) {
      const Operand& tensor = call.inputs[Op::kFirstTensor + index];
      if (tensor.dtype == DType::f64) return simd.scale_f64(data<double>(tensor) + piece.begin, factor, piece.size());
      simd.narrow(tensor.dtype)(F32Piece(simd, tensor, piece).values(), static_cast<float>(factor),
                                Matrix(tensor).element(piece.begin), piece.size());
    });
  }};
}

Kernel prepare(const op::UpdateLossScale& policy, const Instruction&, Machine) {
  using Op = op::UpdateLossScale;
  return {[=](const Instruction& call) {
    float& scale = *data<float>(call.inputs[Op::kScale]);
    int32_t& tracker = *data<int32_t>(call.inputs[Op::kTracker]);
    if (*data<float>(call.inputs[Op::kFoundInf]) != 0) {
      scale *= policy.backoff;
      tracker = 0;
    } else if (int64_t{tracker} + 1 >= policy.growth_interval) {
      scale *= 2;
      tracker = 0;
    } else {
      ++tracker;
    }
    scale = std::clamp(scale, policy.lowest, policy.highest);
  }};
}

}  // namespace whelp::cpu
