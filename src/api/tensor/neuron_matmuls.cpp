#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "api/tensor/low_bit_call.h"
#include "core/arithmetic.h"
#include "graph/neuron_functions.h"

// The projection, the decoder tail and their gradients. The graph's operations take a row for each token and a row for
// each neuron, so each function brings its operands into that layout, and its result back.

namespace whelp {
namespace {

using Arguments = std::span<const Value>;
using Result = op::HeadMatmul::Result;

/// Those that a call does not need are absent.
enum Argument : uint8_t { kInput, kWeights, kInputScales, kWeightScales, kGradient, kMaster };

/// A call of one of the two matmuls, or of one of its gradients.
class MatmulCall {
 public:
  /// x [B, 1 or H, T, D] and w [H, D, N], or y [B, H, T, n] and w [H · N, D]
  enum class Kind : uint8_t { projection, tail };

  MatmulCall(std::string_view function, Kind kind, const Quantized& input, const Quantized& w)
      : call_(function), kind_(kind), input_(input), w_(w) {
    call_.add_codes(input, input_name());
    call_.add_codes(w, "w");
    const Shape in = shape_of(input);
    const Shape matrix = shape_of(w);
    const bool fits = in.size() == 4 && in[1] <= kMaxHeads &&
                      (is_tail() ? matrix.size() == 2 && matrix[0] % in[1] == 0 && in[3] <= matrix[0] / in[1]
                                 : matrix.size() == 3 && matrix[0] <= kMaxHeads && matrix[1] == in[3] &&
                                       (in[1] == 1 || in[1] == matrix[0]));
    if (!fits) {
      call_.reject("{} stands for [{}] and w for [{}], but they must be {}", input_name(), fmt::join(in, ", "),
                   fmt::join(matrix, ", "),
                   is_tail() ? "[B, H, T, n] and [H * N, D], with n at most N" : "[B, 1 or H, T, D] and [H, D, N]");
    }
    if (w.offset != 0) call_.reject("w.offset must be 0: weights have signed codes");
    input_rows = {in[0], in[1], in[2]};
    neuron_rows = {in[0], is_tail() ? in[1] : matrix[0], in[2]};
    width = matrix[1];
    all_neurons = is_tail() ? matrix[0] / in[1] : matrix[2];
    neurons = is_tail() ? in[3] : all_neurons;
  }

  [[nodiscard]] int heads() const { return static_cast<int>(neuron_rows.heads); }
  [[nodiscard]] Shape result_shape() const {
    return {input_rows.batch, is_tail() ? 1 : heads(), input_rows.length, is_tail() ? width : neurons};
  }

  void take_neurons(int64_t count) {
    if (count < 1 || count > all_neurons) call_.reject("neurons must be from 1 to {}, not {}", all_neurons, count);
    neurons = count;
  }

  /// Adds what the forward pass needs, and gives the type of its result.
  TensorType forward(ElementType type) {
    const DType dtype = dtype_of(type);
    if (dtype == DType::i8) call_.reject("type must be a float type or i32, not i8");
    if (dtype != DType::i32) {
      call_.require_precision(dtype, "type");
      add_scales();
    } else {
      const int64_t terms = is_tail() ? heads() * neurons : width;
      if (terms > op::IntegerMatmul::kExactTerms) {
        call_.reject("a sum of {} terms could overflow i32, which takes {} at most: ask for a float type", terms,
                     op::IntegerMatmul::kExactTerms);
      }
      call_.skip();
      call_.skip();
    }
    return {dtype, result_shape()};
  }

  /// These two add what a gradient needs, and give its type.
  TensorType input_gradient(const Tensor& g, const Tensor& master) {
    add_gradient(g);
    if (master) {
      call_.add_floats(master, "master");
      call_.require_aligned(master, "master");
      call_.require_shape(master, "master", {shape_of(w_)});
    } else {
      call_.skip();
    }
    return {Internals::type_of(g).dtype, shape_of(input_)};
  }
  TensorType weight_gradient(const Tensor& g) {
    add_gradient(g);
    return {DType::f32, shape_of(w_)};
  }

  Tensor run(const TensorType& result, const std::function<Value(Arguments)>& build) {
    call_.view_results({result});
    const std::string options =
        fmt::format("D {}, N {}, n {}, offset {}, {}", width, all_neurons, neurons, input_.offset, result.dtype);
    return call_.run(options, [&](Graph&, Arguments arguments) { return std::vector{build(arguments)}; }).front();
  }

  /// The first n of each head's neurons, from w's codes or floats: [H · n, columns], with zeros past D.
  [[nodiscard]] Value neuron_matrix(Value w, int64_t columns) const {
    const int64_t stride = w.columns();
    const op::Rearrange::Axis head{heads(), w.rows() / heads() * stride};
    return arranged(w, {head, {neurons, is_tail() ? stride : 1}, {columns, is_tail() ? 1 : stride, width}},
                    {heads() * neurons, columns});
  }

  [[nodiscard]] Codes weight_codes(Arguments arguments) const {
    return {neuron_matrix(arguments[kWeights], round_up(width, 4)), arguments[kWeightScales]};
  }

  /// For the input's gradient: [H · n, D]
  [[nodiscard]] Value weight_values(Arguments arguments) const {
    const DType dtype = arguments[kGradient].dtype();
    return arguments[kMaster] ? cast(neuron_matrix(arguments[kMaster], width), dtype)
                              : dequantize(weight_codes(arguments), 0, dtype, width);
  }

  HeadRows input_rows;
  /// Of what has a column for each neuron.
  HeadRows neuron_rows;
  int64_t width = 0;
  int64_t all_neurons = 0;
  int64_t neurons = 0;

 private:
  static constexpr int64_t kMaxHeads = std::numeric_limits<int>::max();

  [[nodiscard]] bool is_tail() const { return kind_ == Kind::tail; }
  [[nodiscard]] std::string input_name() const { return is_tail() ? "y" : "x"; }

  void add_scales() {
    std::vector<Shape> shapes = scale_shapes(shape_of(input_));
    if (is_tail() && heads() > 1) {
      if (input_.scales && input_.scales.shape() == shapes.front()) {
        call_.reject("y has a scale for each head, but a sum over heads needs one: quantize it with per_token");
      }
      shapes.erase(shapes.begin());
    }
    call_.add_scales(input_.scales, input_name() + ".scales", shapes);
    call_.add_scales(w_.scales, "w.scales", {Shape{is_tail() ? 1 : heads()}, Shape{1}});
  }

  void add_gradient(const Tensor& g) {
    add_scales();
    call_.add_floats(g, "g");
    call_.require_aligned(g, "g");
    if (!is_tail()) neurons = std::min(Internals::type_of(g).columns(), all_neurons);
    call_.require_shape(g, "g", {result_shape()});
  }

  LowBitCall call_;
  Kind kind_;
  Quantized input_;
  Quantized w_;
};

/// x's codes as head vectors, or with a row for each token if the heads share it.
Codes projection_input(const MatmulCall& call, Arguments arguments) {
  const HeadRows& rows = call.input_rows;
  const Value codes = rows.to_head_vectors(arguments[kInput], round_up(call.width, 4));
  const Value scales = arguments[kInputScales];
  // Fewer scales than rows are shared out evenly, which suits one for all and one for each token.
  if (!scales || scales.columns() < codes.rows()) return {codes, scales};
  const auto [batch, heads, length] = rows;
  return {codes, arranged(scales, {{batch, heads * length}, {length, 1}, {heads, length}}, {codes.rows()})};
}

Value whole_words(Value codes) { return with_columns(codes, round_up(codes.columns(), 4)); }

/// y's codes with a row for each token.
Codes tail_input(const MatmulCall& call, Arguments arguments) {
  return {whole_words(call.input_rows.to_tokens(arguments[kInput], call.neurons)), arguments[kInputScales]};
}

}  // namespace

Tensor projection(const Quantized& x, const Quantized& w, ElementType type, std::optional<int64_t> neurons) {
  MatmulCall call("projection", MatmulCall::Kind::projection, x, w);
  if (neurons) call.take_neurons(*neurons);
  const TensorType result = call.forward(type);
  return call.run(result, [&](Arguments arguments) {
    const Value sums = integer_matmul(projection_input(call, arguments), call.weight_codes(arguments),
                                      {call.heads(), x.offset}, result.dtype, call.input_rows.heads > 1);
    return call.neuron_rows.to_heads(sums);
  });
}

Tensor projection_input_gradient(const Tensor& g, const Quantized& x, const Quantized& w, const Tensor& master) {
  MatmulCall call("projection_input_gradient", MatmulCall::Kind::projection, x, w);
  return call.run(call.input_gradient(g, master), [&](Arguments arguments) {
    const Value dy = call.neuron_rows.to_tokens(arguments[kGradient], call.neurons);
    const Value matrix = call.weight_values(arguments);
    if (call.input_rows.heads == 1) return matmul(dy, matrix);
    return call.input_rows.to_heads(head_matmul(dy, matrix, {call.heads(), Result::vectors}));
  });
}

Tensor projection_weight_gradient(const Tensor& g, const Quantized& x, const Quantized& w) {
  MatmulCall call("projection_weight_gradient", MatmulCall::Kind::projection, x, w);
  return call.run(call.weight_gradient(g), [&](Arguments arguments) {
    const int64_t width = call.width;
    const Value dy = call.neuron_rows.to_tokens(arguments[kGradient], call.neurons);
    const Value values = dequantize(projection_input(call, arguments), x.offset, dy.dtype(), width);
    const Value dw = call.input_rows.heads == 1 ? matmul(dy, values, {.transpose_a = true, .upcast = true})
                                                : head_matmul(dy, values, {call.heads(), Result::matrix}, true);
    return arranged(dw, {{call.heads(), call.neurons * width}, {width, 1}, {call.all_neurons, width, call.neurons}},
                    {call.heads() * width, call.all_neurons});
  });
}

Tensor decoder_tail(const Quantized& y, const Quantized& w, ElementType type) {
  MatmulCall call("decoder_tail", MatmulCall::Kind::tail, y, w);
  const TensorType result = call.forward(type);
  return call.run(result, [&](Arguments arguments) {
    const Value codes = arguments[kWeights];
    const Value transposed = arranged(
        codes, {{call.width, 1}, {call.heads(), call.all_neurons * codes.columns()}, {call.neurons, codes.columns()}},
        {call.width, call.heads() * call.neurons});
    return integer_matmul(tail_input(call, arguments), {whole_words(transposed), arguments[kWeightScales]},
                          {1, y.offset}, result.dtype);
  });
}

Tensor decoder_tail_input_gradient(const Tensor& g, const Quantized& y, const Quantized& w, const Tensor& master) {
  MatmulCall call("decoder_tail_input_gradient", MatmulCall::Kind::tail, y, w);
  return call.run(call.input_gradient(g, master), [&](Arguments arguments) {
    const Value dy = matmul(arguments[kGradient], call.weight_values(arguments), {.transpose_b = true});
    return call.neuron_rows.to_heads(dy);
  });
}

Tensor decoder_tail_weight_gradient(const Tensor& g, const Quantized& y, const Quantized& w) {
  MatmulCall call("decoder_tail_weight_gradient", MatmulCall::Kind::tail, y, w);
  return call.run(call.weight_gradient(g), [&](Arguments arguments) {
    const int64_t width = call.width;
    const Value dy = arguments[kGradient];
    const Value values = dequantize(tail_input(call, arguments), y.offset, dy.dtype(), call.heads() * call.neurons);
    return arranged(matmul(values, dy, {.transpose_a = true, .upcast = true}),
                    {{call.heads(), call.neurons * width}, {call.all_neurons, width, call.neurons}, {width, 1}},
                    {call.heads() * call.all_neurons, width});
  });
}

}  // namespace whelp
