#include "backends/cuda/optim/update_pass.cuh"

namespace whelp::cuda {
namespace {

using Op = op::Update;

__global__ void begin_step_kernel(const float* factor, const float* found_inf, const float* lr, float lr_factor,
                                  int32_t* count, double beta1, double beta2, Step* step) {
  step->skip = *found_inf != 0;
  if (step->skip) return;
  const double t = count != nullptr ? ++*count : 1;
  step->is_first = t == 1;
  step->factor = *factor;
  step->lr = *lr * lr_factor;
  step->correction1 = 1 / (1 - pow(beta1, t));
  step->root_correction2 = rsqrt(1 - pow(beta2, t));
}

/// Null for an operand that is absent or has no address yet.
std::byte* element_of(const Operand& tensor, int64_t index) {
  std::byte* start = pointer(tensor);
  return start != nullptr ? start + index * size_of(tensor.dtype) : nullptr;
}

}  // namespace

UpdatePasses::UpdatePasses(const op::Update& update, const Instruction& call)
    : call_(call), lr_factor_(update.lr_factor) {
  const Operand& directions = call.outputs.empty() ? call.inputs[Op::kDirections] : call.outputs[0];
  int64_t elements_before = 0;
  for (size_t index = 0; index < update.weight_decay.size(); ++index) {
    const std::span<const Operand> tensor = updated_tensor(call, index);
    const int64_t elements = tensor[tensor[Op::kWeight] ? Op::kWeight : Op::kGradient].elements();
    const int64_t group_size = directions ? directions.elements() / directions.shape[0] : elements;
    copy_is_f16_ |= tensor[Op::kCopy].dtype == DType::f16;

    for (int64_t start = 0; start < elements; start += group_size) {
      const auto first_span = static_cast<int>(spans_.size());
      cut_into_spans(
          start, group_size, !directions || group_size % kSpanVector == 0, [&](int64_t first, Extent extent) {
            const auto floats = [&](int input) { return reinterpret_cast<float*>(element_of(tensor[input], first)); };
            spans_.push_back({floats(Op::kWeight), floats(Op::kGradient), floats(Op::kM), floats(Op::kV),
                              element_of(tensor[Op::kCopy], first), element_of(directions, elements_before + first),
                              extent, update.weight_decay[index], static_cast<int>(groups_.size())});
          });
      groups_.push_back({first_span, static_cast<int>(spans_.size())});
    }
    elements_before += elements;
  }
}

PassArguments UpdatePasses::arguments() const {
  std::byte* scratch = pointer(call_.scratch);
  return {reinterpret_cast<Step*>(scratch), reinterpret_cast<float2*>(scratch + kTensorAlignment),
          reinterpret_cast<float*>(scratch + scales_offset()), copy_is_f16_};
}

Launch UpdatePasses::begin_step(double beta1, double beta2) const {
  const auto number = [&](int input) { return pointer<float>(call_.inputs[input]); };
  return launcher(begin_step_kernel, {1, 1}, number(Op::kFactor), number(Op::kFoundInf), number(Op::kLearningRate),
                  lr_factor_, pointer<int32_t>(call_.inputs[Op::kCount]), beta1, beta2, arguments().step);
}

int64_t scratch_bytes(Context&, const op::Update& update, const Instruction& call) {
  return UpdatePasses(update, call).scratch_bytes();
}

}  // namespace whelp::cuda
