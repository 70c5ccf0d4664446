#include "backends/cuda/quant/codes.cuh"

// Decoding BDH. Bound by latency and by the rows of the neurons that fired. A sum over neurons gives each block
// kNeurons of them, and a second kernel adds up the blocks' parts in a fixed order.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kNeurons = 64;

/// A neuron matrix of floats.
template <typename T>
struct FloatRows {
  using Input = T;
  using Sum = float;
  __device__ float operator()(int64_t row, int column) const { return elements[row * columns + column]; }

  const T* elements;
  int64_t columns;
};

template <int kBits>
struct PackedRows {
  using Input = int8_t;
  using Sum = int;
  __device__ int operator()(int64_t row, int column) const {
    return packed_code(bytes + row * row_bytes, column, kBits);
  }

  const uint8_t* bytes;
  int64_t row_bytes;
};

/// Calls `make<T>(rows)`, where T is the result's type.
template <typename Make>
Launch with_rows(const Operand& matrix, int bits, DType result, Make make) {
  return with_type(result, [&]<typename T>() {
    const auto* bytes = pointer<uint8_t>(matrix);
    if (bits == 8) return make.template operator()<T>(PackedRows<8>{bytes, matrix.columns()});
    if (bits == 2) return make.template operator()<T>(PackedRows<2>{bytes, matrix.columns()});
    if (bits == 1) return make.template operator()<T>(PackedRows<1>{bytes, matrix.columns()});
    return make.template operator()<T>(FloatRows<T>{pointer<T>(matrix), matrix.columns()});
  });
}

struct Dots {
  RowScales x_scales, matrix_scales;
  int64_t count, neurons;
  /// How many neurons share a row of x.
  int64_t neurons_per_vector;
  int width;
};

/// A warp for each neuron of each token.
template <typename T, typename Rows>
__global__ void dots_kernel(const typename Rows::Input* x, const Rows matrix, const T* where, T* result, const Dots p) {
  using Sum = Rows::Sum;
  const int64_t at = thread_in_grid() / kWarp;
  if (at >= p.count) return;
  const int64_t neuron = at % p.neurons;
  const int64_t vector = at / p.neurons_per_vector;
  Sum sum = 0;
  if (where == nullptr || static_cast<float>(where[at]) > 0) {
#pragma unroll 8
    for (int d = threadIdx.x % kWarp; d < p.width; d += kWarp)
      sum += static_cast<Sum>(x[vector * p.width + d]) * matrix(neuron, d);
  }
  sum = lanes_sum(sum);
  if (threadIdx.x % kWarp == 0) result[at] = static_cast<float>(sum) * p.x_scales[vector] * p.matrix_scales[neuron];
}

/// Those of a block's neurons whose weight is not 0, in order.
struct Fired {
  int count;
  int neurons[kNeurons];
  float weights[kNeurons];

  /// Every thread calls it. `weight_of` takes a neuron below `available`.
  template <typename Weight>
  __device__ void collect(int available, Weight weight_of) {
    if (threadIdx.x < kWarp) {
      int found = 0;
      for (int neuron = threadIdx.x; neuron < kNeurons; neuron += kWarp) {
        const float weight = neuron < available ? weight_of(neuron) : 0;
        const unsigned lanes = __ballot_sync(kAllLanes, weight != 0);
        const int place = found + __popc(lanes & ((1U << threadIdx.x) - 1));
        if (weight != 0) {
          neurons[place] = neuron;
          weights[place] = weight;
        }
        found += __popc(lanes);
      }
      count = found;
    }
    __syncthreads();
  }
};

/// Blocks are [result rows, parts], and parts lie as [result rows, parts, width].
struct Parts {
  Parts(const Instruction& call, int64_t neurons_per_row)
      : sums(pointer<float>(call.scratch)),
        rows(call.outputs[0].rows()),
        neurons(neurons_per_row),
        count(static_cast<int>(ceil_div(neurons, kNeurons))),
        width(static_cast<int>(call.outputs[0].columns())) {}

  [[nodiscard]] int64_t bytes() const { return rows * count * width * size_of(DType::f32); }
  [[nodiscard]] Geometry geometry() const { return {static_cast<unsigned>(rows * count), kThreads}; }

  [[nodiscard]] __device__ int64_t row() const { return blockIdx.x / count; }
  [[nodiscard]] __device__ int64_t first_neuron() const { return int64_t{blockIdx.x % count} * kNeurons; }
  [[nodiscard]] __device__ int available() const {
    return static_cast<int>(min(neurons - first_neuron(), int64_t{kNeurons}));
  }
  [[nodiscard]] __device__ float& own(int d) const { return sums[int64_t{blockIdx.x} * width + d]; }

  float* sums;
  int64_t rows, neurons;
  int count, width;
};

/// A warp for each element of the result.
template <typename T>
__global__ void total_kernel(const Parts parts, RowScales row_scales, RowScales matrix_scale, T* result) {
  const int64_t at = thread_in_grid() / kWarp;
  if (at >= parts.rows * parts.width) return;
  const int64_t row = at / parts.width;
  const float* first = parts.sums + row * parts.count * parts.width + at % parts.width;
  double sum = 0;
#pragma unroll 4
  for (int part = threadIdx.x % kWarp; part < parts.count; part += kWarp) sum += first[int64_t{part} * parts.width];
  sum = lanes_sum(sum);
  if (threadIdx.x % kWarp == 0) result[at] = static_cast<float>(sum) * row_scales[row] * matrix_scale[0];
}

template <typename T>
Launch total(const Parts& parts, const Operand& row_scales, const Operand& matrix_scale, const Operand& result) {
  return launcher(total_kernel<T>, threads_for(result.elements() * kWarp), parts, RowScales(row_scales, parts.rows),
                  RowScales(matrix_scale, 1), pointer<T>(result));
}

/// With codes a part is a whole number below 2^24, so f32 holds it exactly.
template <typename Rows>
__global__ void neuron_sum_kernel(const typename Rows::Input* y, int64_t y_columns, float offset, const Rows matrix,
                                  const Parts parts) {
  __shared__ Fired fired;
  y += parts.row() * y_columns + parts.first_neuron();
  fired.collect(parts.available(), [&](int neuron) { return static_cast<float>(y[neuron]) + offset; });
  for (int d = threadIdx.x; d < parts.width; d += kThreads) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < fired.count; ++i) sum += fired.weights[i] * matrix(parts.first_neuron() + fired.neurons[i], d);
    parts.own(d) = sum;
  }
}

template <typename T>
struct Recurrence {
  const T* keys;
  const T* values;
  void* state;
  const float* scales;  // null for a state in f32
  T* recent_keys;
  T* recent_values;
  const int32_t* recent_count;
  int heads, window;
  int64_t block;
};

/// Adds what this block's neurons recall of the recent tokens to its part, and appends the new token.
template <typename T>
__device__ void attend_to_recent(const Recurrence<T>& p, const Parts& parts, const Fired& fired, const T* keys,
                                 const T* values) {
  extern __shared__ uint4 shared_words[];  // NOLINT(*-non-const-global-variables): each block has its own
  auto* scores = reinterpret_cast<float*>(shared_words);
  const int64_t sequence = parts.row() / p.heads;
  const int count = min(max(p.recent_count[sequence], 0), p.window - 1);
  const int64_t key_stride = p.heads * parts.neurons;
  const int64_t first_neuron = parts.row() % p.heads * parts.neurons + parts.first_neuron();
  T* recent_keys = p.recent_keys + sequence * p.window * key_stride + first_neuron;
  T* recent_values = p.recent_values + sequence * p.window * parts.width;

  for (int s = threadIdx.x; s < count; s += kThreads) {
    float score = 0;
#pragma unroll 4
    for (int i = 0; i < fired.count; ++i)
      score += fired.weights[i] * static_cast<float>(recent_keys[s * key_stride + fired.neurons[i]]);
    scores[s] = score;
  }
  __syncthreads();
  for (int d = threadIdx.x; d < parts.width; d += kThreads) {
    float sum = 0;
#pragma unroll 8
    for (int s = 0; s < count; ++s) sum += scores[s] * static_cast<float>(recent_values[s * parts.width + d]);
    parts.own(d) += sum;
    if (first_neuron == 0) recent_values[count * parts.width + d] = values[d];
  }
  if (threadIdx.x < parts.available()) recent_keys[count * key_stride + threadIdx.x] = keys[threadIdx.x];
}

template <typename T>
__global__ void recurrent_kernel(const Recurrence<T> p, const Parts parts) {
  __shared__ Fired fired;
  const int64_t first_row = parts.row() * parts.neurons + parts.first_neuron();
  const T* keys = p.keys + first_row;
  const T* values = p.values + parts.row() / p.heads * parts.width;
  fired.collect(parts.available(), [&](int neuron) { return static_cast<float>(keys[neuron]); });
  for (int d = threadIdx.x; d < parts.width; d += kThreads) {
    const float value = values[d];
    float sum = 0;
    for (int i = 0; i < fired.count; ++i) {
      const int64_t at = (first_row + fired.neurons[i]) * parts.width + d;
      if (p.scales != nullptr) {
        sum += fired.weights[i] * static_cast<const int8_t*>(p.state)[at] * p.scales[at / p.block];
      } else {
        float& element = static_cast<float*>(p.state)[at];
        sum += fired.weights[i] * element;
        element += fired.weights[i] * value;
      }
    }
    parts.own(d) = sum;
  }
  if (p.scales != nullptr) attend_to_recent(p, parts, fired, keys, values);
}

}  // namespace

Launch compile(Context&, const op::NeuronDots& dots, const Instruction& call) {
  using Op = op::NeuronDots;
  const Operand& x = call.inputs[Op::kX];
  const Operand& result = call.outputs[0];
  const Dots sizes{{call.inputs[Op::kXScales], x.rows()},
                   {call.inputs[Op::kMatrixScales], result.columns()},
                   result.elements(),
                   result.columns(),
                   result.elements() / x.rows(),
                   static_cast<int>(x.columns())};
  return with_rows(call.inputs[Op::kMatrix], dots.bits, result.dtype, [&]<typename T, typename Rows>(Rows rows) {
    return launcher(dots_kernel<T, Rows>, threads_for(result.elements() * kWarp), pointer<typename Rows::Input>(x),
                    rows, pointer<T>(call.inputs[Op::kWhere]), pointer<T>(result), sizes);
  });
}

int64_t scratch_bytes(Context&, const op::NeuronSum&, const Instruction& call) {
  return Parts(call, call.inputs[op::NeuronSum::kMatrix].rows()).bytes();
}

Launch compile(Context&, const op::NeuronSum& sum, const Instruction& call) {
  using Op = op::NeuronSum;
  const Operand& y = call.inputs[Op::kY];
  const Parts parts(call, call.inputs[Op::kMatrix].rows());
  return with_rows(
      call.inputs[Op::kMatrix], sum.bits, call.outputs[0].dtype, [&]<typename T, typename Rows>(Rows rows) {
        return in_order({launcher(neuron_sum_kernel<Rows>, parts.geometry(), pointer<typename Rows::Input>(y),
                                  y.columns(), static_cast<float>(sum.offset), rows, parts),
                         total<T>(parts, call.inputs[Op::kYScales], call.inputs[Op::kMatrixScale], call.outputs[0])});
      });
}

int64_t scratch_bytes(Context&, const op::RecurrentStep& step, const Instruction& call) {
  return Parts(call, call.inputs[op::RecurrentStep::kKeys].columns() / step.heads).bytes();
}

Launch compile(Context&, const op::RecurrentStep& step, const Instruction& call) {
  using Op = op::RecurrentStep;
  const Operand& keys = call.inputs[Op::kKeys];
  const Operand& recent_keys = call.inputs[Op::kRecentKeys];
  const Parts parts(call, keys.columns() / step.heads);
  const int window = recent_keys ? static_cast<int>(recent_keys.rows() / keys.rows()) : 0;
  Geometry geometry = parts.geometry();
  geometry.shared_bytes = window * static_cast<int>(sizeof(float));
  return with_type(keys.dtype, [&]<typename T>() {
    const Recurrence<T> arguments{pointer<T>(keys),
                                  pointer<T>(call.inputs[Op::kValues]),
                                  pointer(call.inputs[Op::kState]),
                                  pointer<float>(call.inputs[Op::kScales]),
                                  pointer<T>(recent_keys),
                                  pointer<T>(call.inputs[Op::kRecentValues]),
                                  pointer<int32_t>(call.inputs[Op::kRecentCount]),
                                  step.heads,
                                  window,
                                  step.block};
    return in_order(
        {launcher(recurrent_kernel<T>, geometry, arguments, parts), total<T>(parts, {}, {}, call.outputs[0])});
  });
}

}  // namespace whelp::cuda
