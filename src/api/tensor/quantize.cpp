#include <algorithm>

#include "api/tensor/low_bit_call.h"
#include "core/arithmetic.h"
#include "graph/neuron_functions.h"

namespace whelp {
namespace {

/// As the caller sees the codes of a tensor.
TensorType codes_type(const TensorType& values, bool packed) {
  Shape shape = values.shape.empty() ? Shape{1} : values.shape;
  if (packed) shape.back() = ceil_div(shape.back(), 4);
  return {packed ? DType::i32 : DType::i8, shape};
}

int64_t row_bytes(int64_t columns, bool packed) { return packed ? round_up(columns, 4) : columns; }

CodeRange checked_range(const LowBitCall& call, const QuantizeOptions& options) {
  if (options.qmax < 1 || options.qmax > (options.positive_only ? 255 : 127)) {
    call.reject("qmax must be from 1 to 127, or to 255 with positive_only, not {}", options.qmax);
  }
  return {options.qmax, options.positive_only};
}

WeightFormat checked_format(const LowBitCall& call, LowBitFormat format) {
  switch (format) {
    case LowBitFormat::int8: return WeightFormat::int8;
    case LowBitFormat::ternary: return WeightFormat::ternary;
    case LowBitFormat::binary: return WeightFormat::binary;
  }
  call.reject("{} is not a LowBitFormat", static_cast<int>(format));
}

/// A longer block means the same as one of all the elements.
int64_t checked_block(const LowBitCall& call, int64_t block, int64_t elements) {
  if (block < 1) call.reject("block must be 1 or more, not {}", block);
  return std::min(block, elements);
}

/// A token's heads are quantized as one row.
Codes quantize_tokens(Value x, const HeadRows& rows, CodeRange range, Value given_scales, bool packed) {
  const int64_t neurons = x.columns();
  const auto [codes, scales] = quantize(rows.to_tokens(x, neurons), range, given_scales);
  const int64_t columns = row_bytes(neurons, packed);
  return {arranged(codes,
                   {{rows.batch, rows.length * codes.columns()},
                    {rows.heads, neurons},
                    {rows.length, codes.columns()},
                    {columns, 1, neurons}},
                   {x.rows(), columns}),
          scales};
}

}  // namespace

Quantized quantize(const Tensor& x, const QuantizeOptions& options) {
  LowBitCall call("quantize");
  call.add_floats(x, "x");
  const TensorType& type = Internals::type_of(x);
  const CodeRange range = checked_range(call, options);
  if (options.per_token && type.shape.size() != 4) call.reject("x is {}, but per_token needs [B, H, T, n]", type);
  if (options.per_token && options.scales) call.reject("per_token finds the scales: leave it off, or give no scales");

  const std::vector<Shape> shapes = scale_shapes(type.shape);
  std::vector results{codes_type(type, options.packed)};
  if (options.scales) {
    call.add_scales(options.scales, "scales", shapes);
  } else {
    call.skip();
    results.push_back({DType::f32, shapes[options.per_token ? 1 : 0]});
  }
  const int64_t given_count = options.scales ? options.scales.elements() : 1;
  const bool spans_heads = options.per_token || (given_count > 1 && given_count < type.rows());
  call.view_results(results);

  const auto build = [&](Graph&, std::span<const Value> arguments) {
    const Value given = arguments[1];
    Codes found;
    if (spans_heads) {
      const HeadRows rows{type.shape[0], type.shape[1], type.shape[2]};
      found = quantize_tokens(arguments[0], rows, range, given, options.packed);
    } else {
      found = quantize(arguments[0], range, given);
      found.codes = with_columns(found.codes, row_bytes(type.columns(), options.packed));
    }
    return given ? std::vector{found.codes} : std::vector{found.codes, found.scales};
  };
  const std::vector<Tensor> tensors =
      call.run(fmt::format("qmax {}, positive_only {}, per_token {}, packed {}", range.qmax, range.positive_only,
                           options.per_token, options.packed),
               build);
  return {tensors[0], options.scales ? options.scales : tensors[1], type.columns(), range.offset()};
}

Quantized quantize_weights(const Tensor& w, LowBitFormat format, bool packed) {
  LowBitCall call("quantize_weights");
  call.add_floats(w, "w");
  const TensorType& type = Internals::type_of(w);
  if (type.shape.size() != 2 && type.shape.size() != 3) {
    call.reject("w is {}, and must be an encoder [H, D, N] or a decoder [H * N, D]", type);
  }
  const WeightFormat rule = checked_format(call, format);
  const int64_t matrices = type.shape.size() == 3 ? type.shape[0] : 1;
  call.view_results({codes_type(type, packed), {DType::f32, {matrices}}});
  const auto build = [&](Graph&, std::span<const Value> arguments) {
    const auto [codes, scales] = quantize_weights(cast(arguments[0], DType::f32), rule, matrices);
    return std::vector{with_columns(codes, row_bytes(type.columns(), packed)), scales};
  };
  const std::vector<Tensor> tensors = call.run(fmt::format("bits {}, packed {}", bits_of(rule), packed), build);
  return {tensors[0], tensors[1], type.columns()};
}

PackedState pack_state(const Tensor& state, int64_t block) {
  LowBitCall call("pack_state");
  call.add_floats(state, "state");
  const int64_t size = checked_block(call, block, state.elements());
  call.view_results({{DType::i8, state.shape()}, {DType::f32, {ceil_div(state.elements(), size)}}});
  const std::vector<Tensor> tensors =
      call.run(fmt::format("block {}", size), [&](Graph&, std::span<const Value> arguments) {
        const auto [codes, scales] = pack_state(cast(arguments[0], DType::f32), size);
        return std::vector{codes, scales};
      });
  return {tensors[0], tensors[1], block};
}

Tensor unpack_state(const PackedState& packed, ElementType type) {
  LowBitCall call("unpack_state");
  const TensorType& codes = call.check_filled(packed.codes, "packed.codes", {DType::i8});
  const int64_t size = checked_block(call, packed.block, codes.elements());
  const TensorType& scales = call.check(packed.scales, "packed.scales", {DType::f32});
  call.require_shape(packed.scales, "packed.scales", {Shape{ceil_div(codes.elements(), size)}});
  const DType dtype = dtype_of(type);
  if (!is_float(dtype)) call.reject("type must be a float type, not {}", dtype);
  call.require_precision(dtype, "type");

  call.add_view(packed.codes, as_matrix(codes));
  call.add_view(packed.scales, scales);
  call.view_results({{dtype, codes.shape}});
  const auto build = [&](Graph&, std::span<const Value> arguments) {
    return std::vector{cast(unpack_state(Codes{arguments[0], arguments[1]}, size), dtype)};
  };
  return call.run(fmt::format("block {}, {}", size, dtype), build).front();
}

}  // namespace whelp
