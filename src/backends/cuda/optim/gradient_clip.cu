#include <cfloat>
#include <limits>

#include "backends/cuda/runtime/spans.cuh"

// Bound by memory: the norm reads the gradients once, and scaling reads and writes them once.

namespace whelp::cuda {
namespace {

struct Span {
  void* elements;
  Extent extent;
  DType dtype;
};

std::vector<Span> spans_of(std::span<const Operand> tensors) {
  std::vector<Span> spans;
  for (const Operand& tensor : tensors) {
    std::byte* start = pointer(tensor);
    cut_into_spans(0, tensor.elements(), true, [&](int64_t first, Extent extent) {
      spans.push_back({start + first * size_of(tensor.dtype), extent, tensor.dtype});
    });
  }
  return spans;
}

/// Calls visit(pointer, length) over a span, with the pointer in the span's own type.
template <typename Visitor>
__device__ void for_each_typed(const Span& span, Visitor visit) {
  const auto as = [&](auto* elements) {
    for_each_element(span.extent, [&](auto length, int at) { visit(elements + at, length); });
  };
  switch (span.dtype) {
    case DType::f64: return as(static_cast<double*>(span.elements));
    case DType::f16: return as(static_cast<f16*>(span.elements));
    case DType::bf16: return as(static_cast<bf16*>(span.elements));
    default: return as(static_cast<float*>(span.elements));
  }
}

/// The least magnitude that rounds to an infinity in T, where its square alone would not overflow Real.
template <typename T>
constexpr double kTooLarge = std::is_same_v<T, f16>    ? 65520
                             : std::is_same_v<T, bf16> ? 0x1.ffp127
                                                       : 0x1.ffffffp127;

template <typename Real>
__global__ void squares_kernel(const Span* spans, const float* loss_scale, Real* partial_sums) {
  const Real unscale = loss_scale != nullptr ? 1 / Real{*loss_scale} : 1;
  Real sum = 0;
  for_each_typed(spans[blockIdx.x], [&]<typename T>(const T* elements, auto length) {
    constexpr int kLength = decltype(length)::value;
    const Vector<Real, kLength> scaled = cast<Real>(fetch<kLength>(elements));
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const Real g = scaled[i] * unscale;
      sum += g * g;
      if constexpr (std::is_same_v<T, f16> || (sizeof(T) < sizeof(Real) && std::is_same_v<Real, double>)) {
        if (abs(g) >= static_cast<Real>(kTooLarge<T>)) sum = INFINITY;
      }
    }
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

template <typename Real>
struct Clipping {
  Real* factor;
  Real* norm;
  float* found_inf;
};

template <typename Real>
__global__ void clip_factor_kernel(const Real* partial_sums, int count, const float* loss_scale, double max_norm,
                                   Clipping<Real> clipping) {
  double squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) squares += partial_sums[i];
  squares = block_sum(squares);
  if (threadIdx.x > 0) return;
  const double scale = loss_scale != nullptr ? *loss_scale : 1;
  const bool finite = scale > 0 && squares <= std::numeric_limits<Real>::max();
  const double norm = finite ? sqrt(squares) : INFINITY;
  const double clip = finite && max_norm > 0 && norm > max_norm ? max_norm / (norm + 1e-6) : 1;
  *clipping.factor = clip / scale;
  *clipping.norm = norm;
  *clipping.found_inf = finite ? 0 : 1;
}

template <typename Real>
__global__ void scale_kernel(const Span* spans, const Real* factor) {
  const Real by = *factor;
  if (by == 1) return;
  for_each_typed(spans[blockIdx.x], [&]<typename T>(T* elements, auto length) {
    constexpr int kLength = decltype(length)::value;
    using Product = std::conditional_t<std::is_same_v<T, double>, double, Real>;
    Vector<Product, kLength> values = cast<Product>(fetch<kLength>(elements));
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] *= by;
    store(elements, values);
  });
}

__global__ void loss_scale_kernel(op::UpdateLossScale policy, const float* found_inf, float* scale, int32_t* tracker) {
  const bool overflowed = *found_inf != 0;
  const bool grows = !overflowed && *tracker >= policy.growth_interval - 1;
  *scale = fminf(fmaxf(*scale * (overflowed ? policy.backoff : grows ? 2 : 1), policy.lowest), policy.highest);
  *tracker = overflowed || grows ? 0 : *tracker + 1;
}

template <typename Make>
Launch with_real_type(DType dtype, Make make) {
  return dtype == DType::f64 ? make.template operator()<double>() : make.template operator()<float>();
}

}  // namespace

int64_t scratch_bytes(Context&, const op::GradientClip&, const Instruction& call) {
  int64_t spans = 0;
  for (const Operand& gradient : std::span(call.inputs).subspan(op::GradientClip::kFirstGradient)) {
    spans += ceil_div(gradient.elements(), kSpanElements);
  }
  return spans * size_of(call.outputs[op::GradientClip::kNorm].dtype);
}

Launch compile(Context& context, const op::GradientClip& clip, const Instruction& call) {
  using Op = op::GradientClip;
  const std::vector<Span> spans = spans_of(std::span(call.inputs).subspan(Op::kFirstGradient));
  const float* loss_scale = pointer<float>(call.inputs[Op::kLossScale]);
  return with_real_type(call.outputs[Op::kNorm].dtype, [&]<typename Real>() {
    Real* partial_sums = pointer<Real>(call.scratch);
    const Clipping<Real> clipping{pointer<Real>(call.outputs[Op::kFactor]), pointer<Real>(call.outputs[Op::kNorm]),
                                  pointer<float>(call.outputs[Op::kFoundInf])};
    return in_order({over_table(context, squares_kernel<Real>, kSpanThreads, spans, loss_scale, partial_sums),
                     launcher(clip_factor_kernel<Real>, {1, 1024}, partial_sums, static_cast<int>(spans.size()),
                              loss_scale, clip.max_norm, clipping)});
  });
}

Launch compile(Context& context, const op::ScaleInPlace&, const Instruction& call) {
  const Operand& factor = call.inputs[op::ScaleInPlace::kFactor];
  const std::vector<Span> spans = spans_of(std::span(call.inputs).subspan(op::ScaleInPlace::kFirstTensor));
  return with_real_type(factor.dtype, [&]<typename Real>() {
    return over_table(context, scale_kernel<Real>, kSpanThreads, spans, pointer<Real>(factor));
  });
}

Launch compile(Context&, const op::UpdateLossScale& policy, const Instruction& call) {
  using Op = op::UpdateLossScale;
  return launcher(loss_scale_kernel, {1, 1}, policy, pointer<float>(call.inputs[Op::kFoundInf]),
                  pointer<float>(call.inputs[Op::kScale]), pointer<int32_t>(call.inputs[Op::kTracker]));
}

}  // namespace whelp::cuda
