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

/// A call of one of the two products, or of one of its gradients.
class Product {
 public:
  /// x [B, 1 or H, T, D] and w [H, D, N], or y [B, H, T, n] and w [H · N, D]
  enum class Kind : uint8_t { projection, tail };

  Product(std::string_view function, Kind kind, const Quantized& input, const Quantized& w)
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

  /// Adds what the product itself needs, and gives the type of its result.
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
Codes projection_input(const Product& product, Arguments arguments) {
  const HeadRows& rows = product.input_rows;
  const Value codes = rows.to_head_vectors(arguments[kInput], round_up(product.width, 4));
  const Value scales = arguments[kInputScales];
  // Fewer scales than rows are shared out evenly, which suits one for all and one for each token.
  if (!scales || scales.columns() < codes.rows()) return {codes, scales};
  const auto [batch, heads, length] = rows;
  return {codes, arranged(scales, {{batch, heads * length}, {length, 1}, {heads, length}}, {codes.rows()})};
}

Value whole_words(Value codes) { return with_columns(codes, round_up(codes.columns(), 4)); }

/// y's codes with a row for each token.
Codes tail_input(const Product& product, Arguments arguments) {
  return {whole_words(product.input_rows.to_tokens(arguments[kInput], product.neurons)), arguments[kInputScales]};
}

}  // namespace

Tensor projection(const Quantized& x, const Quantized& w, ElementType type, std::optional<int64_t> neurons) {
  Product product("projection", Product::Kind::projection, x, w);
  if (neurons) product.take_neurons(*neurons);
  const TensorType result = product.forward(type);
  return product.run(result, [&](Arguments arguments) {
    const Value sums = integer_matmul(projection_input(product, arguments), product.weight_codes(arguments),
                                      {product.heads(), x.offset}, result.dtype, product.input_rows.heads > 1);
    return product.neuron_rows.to_heads(sums);
  });
}

Tensor projection_input_gradient(const Tensor& g, const Quantized& x, const Quantized& w, const Tensor& master) {
  Product product("projection_input_gradient", Product::Kind::projection, x, w);
  return product.run(product.input_gradient(g, master), [&](Arguments arguments) {
    const Value dy = product.neuron_rows.to_tokens(arguments[kGradient], product.neurons);
    const Value matrix = product.weight_values(arguments);
    if (product.input_rows.heads == 1) return matmul(dy, matrix);
    return product.input_rows.to_heads(head_matmul(dy, matrix, {product.heads(), Result::vectors}));
  });
}

Tensor projection_weight_gradient(const Tensor& g, const Quantized& x, const Quantized& w) {
  Product product("projection_weight_gradient", Product::Kind::projection, x, w);
  return product.run(product.weight_gradient(g), [&](Arguments arguments) {
    const int64_t width = product.width;
    const Value dy = product.neuron_rows.to_tokens(arguments[kGradient], product.neurons);
    const Value values = dequantize(projection_input(product, arguments), x.offset, dy.dtype(), width);
    const Value dw = product.input_rows.heads == 1 ? matmul(dy, values, {.transpose_a = true, .upcast = true})
                                                   : head_matmul(dy, values, {product.heads(), Result::matrix}, true);
    return arranged(
        dw, {{product.heads(), product.neurons * width}, {width, 1}, {product.all_neurons, width, product.neurons}},
        {product.heads() * width, product.all_neurons});
  });
}

Tensor decoder_tail(const Quantized& y, const Quantized& w, ElementType type) {
  Product product("decoder_tail", Product::Kind::tail, y, w);
  const TensorType result = product.forward(type);
  return product.run(result, [&](Arguments arguments) {
    const Value codes = arguments[kWeights];
    const Value transposed = arranged(codes,
                                      {{product.width, 1},
                                       {product.heads(), product.all_neurons * codes.columns()},
                                       {product.neurons, codes.columns()}},
                                      {product.width, product.heads() * product.neurons});
    return integer_matmul(tail_input(product, arguments), {whole_words(transposed), arguments[kWeightScales]},
                          {1, y.offset}, result.dtype);
  });
}

Tensor decoder_tail_input_gradient(const Tensor& g, const Quantized& y, const Quantized& w, const Tensor& master) {
  Product product("decoder_tail_input_gradient", Product::Kind::tail, y, w);
  return product.run(product.input_gradient(g, master), [&](Arguments arguments) {
    const Value dy = matmul(arguments[kGradient], product.weight_values(arguments), {.transpose_b = true});
    return product.neuron_rows.to_heads(dy);
  });
}

Tensor decoder_tail_weight_gradient(const Tensor& g, const Quantized& y, const Quantized& w) {
  Product product("decoder_tail_weight_gradient", Product::Kind::tail, y, w);
  return product.run(product.weight_gradient(g), [&](Arguments arguments) {
    const int64_t width = product.width;
    const Value dy = arguments[kGradient];
    const Value values =
        dequantize(tail_input(product, arguments), y.offset, dy.dtype(), product.heads() * product.neurons);
    return arranged(
        matmul(values, dy, {.transpose_a = true, .upcast = true}),
        {{product.heads(), product.neurons * width}, {product.all_neurons, width, product.neurons}, {width, 1}},
        {product.heads() * product.all_neurons, width});
  });
}

}  // namespace whelp
