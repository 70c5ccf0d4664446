#include <algorithm>
#include <cfloat>
#include <span>

#include "backends/cuda/vectors.cuh"

// Bound by memory: clipping reads the gradients once, and the update makes one pass over everything. Each is one launch
// for all tensors, in which a block looks up its piece in a table.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorLength = 4;
constexpr int64_t kPieceElements = 8192;

struct GradientPiece {
  const float* gradient;
  int count;
};

struct UpdatePiece {
  const float* gradient;
  float* weight;
  float* m;
  float* v;
  bf16* copy;
  int count;
  float weight_decay;
};

/// Calls visit(length, index) over a piece: by vectors, then over what is left.
template <typename Visitor>
__device__ void for_each_element(int count, Visitor visit) {
  const int whole = count / kVectorLength * kVectorLength;
#pragma unroll 4
  for (int at = threadIdx.x * kVectorLength; at < whole; at += kThreads * kVectorLength) {
    visit(std::integral_constant<int, kVectorLength>{}, at);
  }
  if (whole + threadIdx.x < count) visit(std::integral_constant<int, 1>{}, whole + threadIdx.x);
}

__global__ void squares_kernel(const GradientPiece* pieces, float* partial_sums) {
  const GradientPiece piece = pieces[blockIdx.x];
  float sum = 0;
  for_each_element(piece.count, [&](auto length, int at) {
    constexpr int kLength = decltype(length)::value;
    const Floats<kLength> g = load<kLength>(piece.gradient + at);
#pragma unroll
    for (int i = 0; i < kLength; ++i) sum += g[i] * g[i];
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

__global__ void verdict_kernel(const float* partial_sums, int count, float max_norm, op::ClipVerdict* verdict) {
  double squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) squares += partial_sums[i];
  squares = block_sum(squares);
  if (threadIdx.x > 0) return;
  const auto norm = static_cast<float>(sqrt(squares));
  *verdict = squares <= FLT_MAX
                 ? op::ClipVerdict{max_norm > 0 && norm > max_norm ? max_norm / (norm + 1e-6F) : 1, norm, 0}
                 : op::ClipVerdict{1, INFINITY, 1};
}

/// What is the same for every element in a step.
struct Coefficients {
  bool skip;
  float clip, rate, step_size, root_correction;
  float beta1, beta2, rest1, rest2, epsilon;
};

__global__ void begin_step_kernel(const op::ClipVerdict* verdict, const float* rate, int32_t* count, double beta1,
                                  double beta2, double epsilon, Coefficients* result) {
  result->skip = verdict->found_inf != 0;
  if (result->skip) return;
  const double t = ++*count;
  result->clip = verdict->factor;
  result->rate = *rate;
  result->step_size = *rate / (1 - pow(beta1, t));
  result->root_correction = rsqrt(1 - pow(beta2, t));
  result->beta1 = beta1;
  result->beta2 = beta2;
  result->rest1 = 1 - beta1;
  result->rest2 = 1 - beta2;
  result->epsilon = epsilon;
}

__global__ void adamw_kernel(const UpdatePiece* pieces, const Coefficients* coefficients) {
  if (coefficients->skip) return;
  const Coefficients c = *coefficients;
  const UpdatePiece piece = pieces[blockIdx.x];
  const float kept = 1 - c.rate * piece.weight_decay;
  for_each_element(piece.count, [&](auto length, int at) {
    constexpr int kLength = decltype(length)::value;
    const Floats<kLength> gradient = load<kLength>(piece.gradient + at);
    Floats<kLength> weight = load<kLength>(piece.weight + at);
    Floats<kLength> m = load<kLength>(piece.m + at);
    Floats<kLength> v = load<kLength>(piece.v + at);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const float g = c.clip * gradient[i];
      m[i] = c.beta1 * m[i] + c.rest1 * g;
      v[i] = c.beta2 * v[i] + c.rest2 * g * g;
      weight[i] = weight[i] * kept - c.step_size * m[i] / (sqrtf(v[i]) * c.root_correction + c.epsilon);
    }
    store(piece.weight + at, weight);
    store(piece.m + at, m);
    store(piece.v + at, v);
    if (piece.copy != nullptr) store(piece.copy + at, weight);
  });
}

/// Calls add(first element, count) for each piece of a tensor.
template <typename Add>
void cut_into_pieces(const Operand& tensor, Add add) {
  for (int64_t first = 0; first < tensor.elements(); first += kPieceElements) {
    add(first, static_cast<int>(std::min(kPieceElements, tensor.elements() - first)));
  }
}

/// A launch with a block for each piece. It owns the table.
template <typename Piece, typename Argument, typename Given>
Launch over_pieces(const Context& context, void (*kernel)(const Piece*, Argument), const std::vector<Piece>& pieces,
                   Given argument) {
  const size_t bytes = std::span(pieces).size_bytes();
  const std::shared_ptr<std::byte> table = allocate_device(static_cast<int64_t>(bytes));
  check(cudaMemcpyAsync(table.get(), pieces.data(), bytes, cudaMemcpyHostToDevice, context.stream), "copying a table");
  check(cudaStreamSynchronize(context.stream), "copying a table");
  const Launch launch = launcher(kernel, {static_cast<unsigned>(pieces.size()), kThreads},
                                 reinterpret_cast<const Piece*>(table.get()), argument);
  return [table, launch](cudaStream_t stream) { launch(stream); };
}

}  // namespace

int64_t scratch_bytes(Context&, const op::GradientClip&, const Instruction& call) {
  int64_t pieces = 0;
  for (const Operand& gradient : call.inputs) pieces += ceil_div(gradient.elements(), kPieceElements);
  return pieces * size_of(DType::f32);
}

Launch compile(Context& context, const op::GradientClip& clip, const Instruction& call) {
  std::vector<GradientPiece> pieces;
  for (const Operand& gradient : call.inputs) {
    cut_into_pieces(gradient,
                    [&](int64_t first, int count) { pieces.push_back({pointer<float>(gradient) + first, count}); });
  }
  float* partial_sums = pointer<float>(call.scratch);
  return in_order({over_pieces(context, squares_kernel, pieces, partial_sums),
                   launcher(verdict_kernel, {1, 1024}, partial_sums, static_cast<int>(pieces.size()), clip.max_norm,
                            pointer<op::ClipVerdict>(call.outputs[0]))});
}

int64_t scratch_bytes(Context&, const op::AdamW&, const Instruction&) { return sizeof(Coefficients); }

Launch compile(Context& context, const op::AdamW& adamw, const Instruction& call) {
  using Op = op::AdamW;
  std::vector<UpdatePiece> pieces;
  for (size_t index = 0; index < adamw.weight_decay.size(); ++index) {
    const Operand* tensor = &call.inputs[Op::kFirstTensor + index * Op::kInputsPerTensor];
    cut_into_pieces(tensor[Op::kWeight], [&](int64_t first, int count) {
      const auto part = [&](int which) { return pointer<float>(tensor[which]) + first; };
      bf16* copy = tensor[Op::kCopy] ? pointer<bf16>(tensor[Op::kCopy]) + first : nullptr;
      pieces.push_back(
          {part(Op::kGradient), part(Op::kWeight), part(Op::kM), part(Op::kV), copy, count, adamw.weight_decay[index]});
    });
  }
  auto* coefficients = pointer<Coefficients>(call.scratch);
  return in_order({launcher(begin_step_kernel, {1, 1}, pointer<op::ClipVerdict>(call.inputs[Op::kVerdict]),
                            pointer<float>(call.inputs[Op::kRate]), pointer<int32_t>(call.inputs[Op::kCount]),
                            adamw.beta1, adamw.beta2, adamw.epsilon, coefficients),
                   over_pieces(context, adamw_kernel, pieces, coefficients)});
}

}  // namespace whelp::cuda
