#include "weights/weights.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "models/inference_weights.h"
#include "quant/frozen_weights.h"
#include "quant/low_bit_matmuls.h"
#include "quant/round_to_blocks.h"
#include "weights/fp8_weights.h"

namespace whelp {
namespace {

float scale_of(WeightFormat format, std::span<const float> weights) {
  float largest = 0;
  double sum = 0;
  for (const float weight : weights) {
    largest = std::max(largest, std::abs(weight));
    sum += std::abs(weight);
  }
  const auto mean = static_cast<float>(sum / static_cast<double>(weights.size()));
  return std::isfinite(mean) ? weight_scale(format, largest, mean) : mean;
}

bool is_flipped(const Parameter& matrix) { return matrix.hidden == HiddenLayout::inputs_by_outputs; }

bool has_codes(const Runtime& runtime, const Parameter& parameter) {
  return runtime.variables().contains(codes_name(parameter));
}

void write_codes(Runtime& runtime, const Parameter& parameter, const TensorView& codes, const TensorView& scales) {
  runtime.write(codes_name(parameter), codes);
  runtime.write(scales_name(parameter), scales);
}

void write_as_codes(Runtime& runtime, const Parameter& parameter, const TensorView& weights) {
  const PackedMatrix packed = pack_matrix(parameter, weights);
  write_codes(runtime, parameter, packed.codes, packed.scales);
}

/// Of each of the matrices that lie one below the other.
HostTensor transpose(const TensorView& tensor, int64_t matrices, Shape result_shape) {
  constexpr int64_t kTile = 16;
  const HostTensor source = tensor.to(DType::f32);
  HostTensor result = HostTensor::zeros({DType::f32, std::move(result_shape)});
  const int64_t rows = source.type.rows() / matrices;
  const int64_t columns = source.type.columns();
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    const std::span from = source.as<float>().subspan(matrix * rows * columns);
    const std::span to = result.as<float>().subspan(matrix * rows * columns);
    for (int64_t first = 0; first < rows; first += kTile) {
      for (int64_t c = 0; c < columns; ++c) {
        for (int64_t r = first; r < std::min(first + kTile, rows); ++r) to[c * rows + r] = from[r * columns + c];
      }
    }
  }
  return result;
}

/// int8, with a scale for each row.
PackedMatrix pack_rows(const TensorView& matrix) {
  const int64_t rows = matrix.type.rows();
  const int64_t columns = matrix.type.columns();
  const int64_t length = packed_row_bytes(columns, 8);
  PackedMatrix packed{HostTensor::zeros({DType::i8, {rows, length}}), HostTensor::zeros({DType::f32, {rows}})};
  for (int64_t r = 0; r < rows; ++r) {
    const HostTensor floats = matrix.elements(r * columns, columns).to(DType::f32);
    const std::span row = floats.as<float>();
    const float scale = packed.scales.as<float>()[r] = scale_of(WeightFormat::int8, row);
    if (!std::isfinite(scale)) continue;
    // No weight is out of range, so this needs neither code_of's clamp nor its call of std::round.
    std::ranges::transform(row, &packed.codes.as<int8_t>()[r * length], [&](float weight) {
      return static_cast<int8_t>(weight / scale + std::copysign(0.5F, weight));
    });
  }
  return packed;
}

HostTensor gain_of(const TensorView& weight, const Parameter::Gain& gain) {
  HostTensor result = weight.to(DType::f32);
  for (float& element : result.as<float>()) element = (element + gain.offset) * gain.factor;
  return result;
}

void write_rows(Runtime& runtime, const Parameter& parameter, const TensorView& tensor) {
  HostTensor flipped;
  if (is_flipped(parameter)) flipped = transposed(tensor);
  const TensorView rows = flipped.bytes.empty() ? tensor : flipped;
  if (!runtime.variables().contains(row_scales_name(parameter))) return runtime.write(rows_name(parameter), rows);
  const PackedMatrix packed = pack_rows(rows);
  runtime.write(rows_name(parameter), packed.codes);
  runtime.write(row_scales_name(parameter), packed.scales);
}

/// In f32.
HostTensor reordered(const TensorView& matrix, const Parameter::ColumnOrder& order) {
  const HostTensor source = matrix.to(DType::f32);
  HostTensor result = HostTensor::zeros(source.type);
  const int64_t columns = source.type.columns();
  float* next = result.as<float>().data();
  for (int64_t row = 0; row < source.type.rows(); ++row) {
    for (int64_t start = 0; start < order.stride * order.run; start += order.run) {
      for (int64_t column = start; column < columns; column += order.stride * order.run) {
        next = std::copy_n(&source.as<float>()[row * columns + column], order.run, next);
      }
    }
  }
  return result;
}

/// Whether blocks of a type have their weights in the order of the parameter's floats.
bool lies_as_floats(const Parameter& matrix, DType type) {
  return !is_flipped(matrix) && matrix.columns_of_blocks(type).stride == 1;
}

/// The type of the blocks that a runtime holds a parameter in, if any.
std::optional<DType> kept_blocks(const Runtime& runtime, const Parameter& parameter) {
  const auto found = runtime.variables().find(kept_name(parameter));
  if (found == runtime.variables().end() || !is_blocks(found->second.dtype)) return std::nullopt;
  return found->second.dtype;
}

/// Rounds a few matrices at once, so that the cores stay busy while one is allocated or copied to the device.
class RoundingQueue {
 public:
  explicit RoundingQueue(Runtime& runtime) : runtime_(&runtime) {}

  void add(const Parameter& matrix, const StoredWeight& weights, DType type) {
    if (jobs_.size() == kMostJobs) write_oldest();
    jobs_.emplace_back(kept_name(matrix), std::async(std::launch::async, blocks_of, matrix, weights, type));
  }
  void finish() {
    while (!jobs_.empty()) write_oldest();
  }

 private:
  static constexpr size_t kMostJobs = 3;

  void write_oldest() {
    runtime_->write(jobs_.front().first, jobs_.front().second.get());
    jobs_.pop_front();
  }

  Runtime* runtime_;
  std::deque<std::pair<VariableName, std::future<HostTensor>>> jobs_;
};

}  // namespace

HostTensor converted(HostTensor tensor, DType dtype) {
  return tensor.type.dtype == dtype ? std::move(tensor) : tensor.to(dtype);
}

PackedMatrix pack_matrix(const Parameter& parameter, const TensorView& weights) {
  const WeightFormat format = is_low_bit(parameter) ? parameter.quantization.weights : WeightFormat::int8;
  const int bits = bits_of(format);
  const int64_t rows = parameter.shape[0] / parameter.matrices();
  const int64_t columns = parameter.shape[1];
  const int64_t row_bytes = packed_row_bytes(columns, bits);
  const HostTensor floats = weights.to(DType::f32);
  PackedMatrix packed{HostTensor::zeros({DType::i8, {parameter.shape[0], row_bytes}}),
                      HostTensor::zeros({DType::f32, {parameter.matrices()}})};
  for (int64_t index = 0; index < parameter.matrices(); ++index) {
    const std::span matrix = floats.as<float>().subspan(index * rows * columns, rows * columns);
    const float scale = packed.scales.as<float>()[index] = scale_of(format, matrix);
    for (int64_t r = 0; r < rows; ++r) {
      uint8_t* row = &packed.codes.as<uint8_t>()[(index * rows + r) * row_bytes];
      for (int64_t c = 0; c < columns; ++c)
        pack_code(row, c, bits, weight_code(format, matrix[r * columns + c], scale));
    }
  }
  return packed;
}

HostTensor blocks_of(const Parameter& matrix, const TensorView& weights, DType type) {
  if (lies_as_floats(matrix, type)) return round_to_blocks(weights, type, matrix.name);
  return round_to_blocks(is_flipped(matrix) ? transposed(weights) : reordered(weights, matrix.file_columns), type,
                         matrix.name);
}

HostTensor floats_of(const Parameter& parameter, const StoredWeight& stored) {
  if (is_blocks(stored.type.dtype)) {
    const TensorView blocks{{stored.type.dtype, parameter.shape_of_blocks()}, stored.bytes};
    if (lies_as_floats(parameter, blocks.type.dtype)) return blocks.to(DType::f32);
    if (is_flipped(parameter)) return transposed(blocks);
    return reordered(blocks, parameter.file_columns.inverse(blocks.type.columns()));
  }
  if (!stored.scales) return from_stored_layout(parameter, stored.to(stored.type.dtype));
  const HostTensor scales = stored.scales->to(DType::f32);
  const int bits = bits_of(parameter.quantization.weights);
  const int64_t rows = parameter.shape[0];
  const int64_t columns = parameter.shape[1];
  HostTensor floats = HostTensor::zeros({DType::f32, parameter.shape});
  for (int64_t r = 0; r < rows; ++r) {
    const auto* codes = reinterpret_cast<const uint8_t*>(&stored.bytes[r * stored.type.columns()]);
    const float scale = scales.as<float>()[r / (rows / parameter.matrices())];
    const std::span row = floats.as<float>().subspan(r * columns, columns);
    for (int64_t c = 0; c < columns; ++c) row[c] = scale * static_cast<float>(packed_code(codes, c, bits));
  }
  return floats;
}

void write_weight(Runtime& runtime, const Parameter& parameter, const TensorView& tensor) {
  if (tensor.type.shape != parameter.shape) {
    fail("'{}' is {}, but was given {}", parameter.name, TensorType{tensor.type.dtype, parameter.shape}, tensor.type);
  }
  if (const std::optional<DType> type = kept_blocks(runtime, parameter)) {
    return runtime.write(kept_name(parameter), blocks_of(parameter, tensor, *type));
  }
  bool found = has_codes(runtime, parameter);
  if (found) write_as_codes(runtime, parameter, tensor);
  if (runtime.variables().contains(rows_name(parameter))) {
    write_rows(runtime, parameter, tensor);
    found = true;
  }
  if (parameter.gain && runtime.variables().contains(gain_name(parameter))) {
    runtime.write(gain_name(parameter), gain_of(tensor, *parameter.gain));
    found = true;
  }
  for (const Role role : {Role::weight, Role::working_copy}) {
    const VariableName name{role, parameter.name};
    if (!runtime.variables().contains(name)) continue;
    runtime.write(name, tensor);
    found = true;
  }
  if (!found) fail("no plan that uses '{}' has been reserved", parameter.name);
}

void load_weights(Runtime& runtime, std::span<const Parameter> parameters, const StoredWeights& read) {
  // The parts of a stack share a scale in fp8, so those are written together.
  std::vector<StoredWeight> waiting;
  std::map<VariableName, TensorView> in_fp8;
  RoundingQueue rounding(runtime);
  for (const Parameter& parameter : parameters) {
    StoredWeight stored = read(parameter);
    if (parameter.is_of_experts()) stored.type.shape = parameter.shape;
    const DType type = stored.type.dtype;
    const std::optional<DType> kept = kept_blocks(runtime, parameter);
    if (type == kept) {
      runtime.map_or_write(kept_name(parameter), stored, stored.owner());
      continue;
    }
    if (is_blocks(type) && !lies_as_floats(parameter, type)) stored = floats_of(parameter, stored);
    if (kept) {
      rounding.add(parameter, stored, *kept);
    } else if (stored.scales) {
      write_codes(runtime, parameter, stored, *stored.scales);
    } else if (runtime.variables().contains(frozen_scale_name(parameter.name))) {
      const VariableName name = kept_name(parameter);
      if (runtime.stacked_with(name).size() > 1) {
        in_fp8[name] = waiting.emplace_back(stored);
      } else {
        write_in_fp8(runtime, {{name, stored}});
      }
    } else if (parameter.transposed_as.empty()) {
      write_weight(runtime, parameter, stored);
    } else {
      write_weight(runtime, parameter, transpose(stored, parameter.matrices(), parameter.shape));
    }
  }
  rounding.finish();
  write_in_fp8(runtime, in_fp8);
}

HostTensor read_weight(const Runtime& runtime, const Parameter& parameter) {
  return runtime.read({Role::weight, parameter.name}, parameter.shape);
}

void refresh_codes(Runtime& runtime, std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) {
    if (has_codes(runtime, parameter)) write_as_codes(runtime, parameter, read_weight(runtime, parameter));
  }
}

HostTensor transposed(const TensorView& matrix, int64_t matrices) {
  return transpose(matrix, matrices, {matrices * matrix.type.columns(), matrix.type.rows() / matrices});
}

Shape stored_shape(const Parameter& parameter) {
  if (parameter.is_of_experts()) {
    return {parameter.experts.count, parameter.shape[0] / parameter.experts.count, parameter.shape[1]};
  }
  return parameter.transposed_as.empty() ? parameter.shape : parameter.transposed_as;
}

HostTensor to_stored_layout(const Parameter& parameter, HostTensor tensor) {
  if (parameter.is_of_experts()) tensor.type.shape = stored_shape(parameter);
  if (parameter.transposed_as.empty()) return tensor;
  return transpose(tensor, parameter.matrices(), parameter.transposed_as);
}

HostTensor from_stored_layout(const Parameter& parameter, HostTensor tensor) {
  if (parameter.is_of_experts()) tensor.type.shape = parameter.shape;
  if (parameter.transposed_as.empty()) return tensor;
  return transpose(tensor, parameter.matrices(), parameter.shape);
}

void initialize_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed) {
  const Random random = Random(seed).fork("weights");
  for (const Parameter& parameter : parameters) {
    HostTensor tensor = HostTensor::zeros({DType::f32, parameter.shape});
    random.fork(parameter.name).fill_normal(tensor.as<float>(), parameter.init.mean, parameter.init.deviation);
    write_weight(runtime, parameter, tensor);
  }
}

int64_t count_elements(std::span<const Parameter> parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (!parameter.is_buffer) count += TensorType{.shape = parameter.shape}.elements();
  }
  return count;
}

}  // namespace whelp
