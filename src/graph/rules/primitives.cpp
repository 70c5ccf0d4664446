#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "graph/rules/rules.h"

namespace whelp {
namespace {

constexpr auto kScalars = std::to_array<ScalarInfo>({
    {Scalar::identity, "identity", 1, "a"},
    {Scalar::stop_gradient, "stop_gradient", 1, "a, through which no gradient flows"},
    {Scalar::add, "add", 2, "a + b"},
    {Scalar::subtract, "subtract", 2, "a - b"},
    {Scalar::multiply, "multiply", 2, "a * b"},
    {Scalar::divide, "divide", 2, "a / b"},
    {Scalar::pow, "pow", 2, "a to the power of b; a may be negative only if b is a whole number"},
    {Scalar::maximum, "maximum", 2, "the larger of a and b; at a tie, b gets the gradient"},
    {Scalar::minimum, "minimum", 2, "the smaller of a and b; at a tie, b gets the gradient"},
    {Scalar::greater, "greater", 2, "1 where a > b, and else 0; it has no gradient"},
    {Scalar::where, "where", 3, "b where a is not 0, and else c"},
    {Scalar::abs, "abs", 1, "the magnitude of a"},
    {Scalar::exp, "exp", 1, "e to the power of a"},
    {Scalar::log, "log", 1, "the natural logarithm of a"},
    {Scalar::sqrt, "sqrt", 1, "the square root of a"},
    {Scalar::rsqrt, "rsqrt", 1, "1 / sqrt(a)"},
    {Scalar::tanh, "tanh", 1, "the hyperbolic tangent of a"},
    {Scalar::sigmoid, "sigmoid", 1, "1 / (1 + exp(-a))"},
    {Scalar::erf, "erf", 1, "the error function of a"},
    {Scalar::sin, "sin", 1, "the sine of a, in radians"},
    {Scalar::cos, "cos", 1, "the cosine of a, in radians"},
});

/// A whole power up to this is a few multiplications, which are faster and more exact.
constexpr double kMostMultipliedPower = 8;

bool broadcasts_to(Value x, int64_t rows, int64_t columns) {
  return is_float(x.dtype()) && (x.rows() == rows || x.rows() == 1) && (x.columns() == columns || x.columns() == 1);
}

TensorType result_type(std::string_view name, const std::vector<Value>& values) {
  if (values.empty()) fail("{} needs a value among its arguments", name);
  const int64_t rows = std::ranges::max(values, {}, &Value::rows).rows();
  const int64_t columns = std::ranges::max(values, {}, &Value::columns).columns();
  const auto fits = [&](Value x) { return broadcasts_to(x, rows, columns); };
  require(std::ranges::all_of(values, fits), {name}, "float tensors of one shape, or of one row or column of it",
          {values.front(), values.size() > 1 ? values[1] : Value{}, values.size() > 2 ? values[2] : Value{}});
  const auto is_whole = [&](Value x) { return x.rows() == rows && x.columns() == columns; };
  const auto rank = [](Value x) { return x.type().shape.size(); };
  const Value leader =
      std::ranges::max(values, {}, [&](Value x) { return std::tuple(is_whole(x), rank(x), size_of(x.dtype())); });
  // A vector beside a column gives a matrix, even if that column has one row.
  const bool leads = is_whole(leader) && rank(leader) == rank(std::ranges::max(values, {}, rank));
  return leads ? leader.type() : TensorType{full_precision(leader.dtype()), {rows, columns}};
}

Value emit_primitive(Scalar function, const std::vector<ValueOrNumber>& arguments) {
  op::Primitive primitive{function};
  std::vector<Value> inputs;
  for (const ValueOrNumber& term : arguments) {
    primitive.constants.at(inputs.size()) = term.number;
    inputs.push_back(term.value);
  }
  std::vector<Value> values = inputs;
  std::erase_if(values, [](Value x) { return !x; });
  const TensorType type = result_type(kScalars.at(static_cast<size_t>(function)).name, values);
  Graph& graph = values.front().graph();
  const Value result = graph.declare(type);
  graph.append(primitive, inputs, {result});
  return result;
}

/// The commonest cases that have a better form.
std::optional<Value> simplified(Scalar function, ValueOrNumber a, ValueOrNumber b) {
  if (function == Scalar::add && a.value && b.value && is_float(a.value.dtype()) && a.value.type() == b.value.type()) {
    return emit(op::Add{}, {a.value, b.value}, a.value.type());
  }
  if (!a.value || b.value) return std::nullopt;
  if (function == Scalar::multiply && b.number == 1) return a.value;
  const double count = std::abs(b.number);
  if (function != Scalar::pow || count != std::round(count) || count < 1 || count > kMostMultipliedPower) {
    return std::nullopt;
  }
  Value power = a.value;
  for (int factors = 1; factors < count; ++factors) power = emit_primitive(Scalar::multiply, {power, a});
  return b.number > 0 ? power : emit_primitive(Scalar::divide, {1, power});
}

/// b − 1, for the slope of a power. An exponent of 0 stays, since 0 · a⁻¹ would be NaN at a = 0.
ValueOrNumber lowered_exponent(ValueOrNumber b) {
  if (b.value) return where(b.value, b - 1, 0);
  return b.number == 0 ? 0 : b.number - 1;
}

/// dy times the slope of y = function(arguments) along one of them. It is absent where there is none.
Value chain_rule(Scalar function, const std::vector<ValueOrNumber>& arguments, int along, Value y, Value dy) {
  const ValueOrNumber a = arguments.front();
  const ValueOrNumber b = arguments.back();
  const auto if_chosen = [&](Value first_wins) {
    return along + 2 == std::ssize(arguments) ? where(first_wins, dy, 0) : where(first_wins, 0, dy);
  };
  switch (function) {
    case Scalar::identity:
    case Scalar::add: return dy;
    case Scalar::stop_gradient:
    case Scalar::greater: return {};
    case Scalar::subtract: return along == 0 ? dy : -dy;
    case Scalar::multiply: return dy * arguments[1 - along];
    case Scalar::divide: return along == 0 ? dy / b : -dy * y / b;
    case Scalar::pow:
      if (along == 0) return dy * b * pow(a.value, lowered_exponent(b));
      return dy * y * (a.value ? ValueOrNumber(where(a.value, log(a.value), 0)) : std::log(a.number));
    case Scalar::maximum: return if_chosen(greater(a, b));
    case Scalar::minimum: return if_chosen(greater(b, a));
    case Scalar::where:
      return along == 0 ? Value{} : if_chosen(a.value ? a.value : constant(y.graph(), y.type(), a.number));
    case Scalar::abs: return dy * (greater(a, 0) - greater(0, a));
    case Scalar::exp: return dy * y;
    case Scalar::log: return dy / a;
    case Scalar::sqrt: return dy * 0.5 / y;
    case Scalar::rsqrt: return dy * -0.5 * y / a;
    case Scalar::tanh: return dy * (1 - y * y);
    case Scalar::sigmoid: return dy * (y * (1 - y));
    case Scalar::erf: return dy * (2 * std::numbers::inv_sqrtpi) * exp(-(a * a));
    case Scalar::sin: return dy * cos(a.value);
    case Scalar::cos: return -dy * sin(a.value);
  }
  return {};
}

/// Undoes a broadcast.
Value sum_to(Value gradient, const TensorType& type) {
  if (type.columns() < gradient.columns()) gradient = row_sum(reshape(gradient, {gradient.rows(), gradient.columns()}));
  if (type.rows() < gradient.rows()) gradient = sum_rows(reshape(gradient, {gradient.rows(), gradient.columns()}));
  return reshape(cast(gradient, type.dtype), type.shape);
}

Value reduce_rows(const op::RowReduce& reduce, Value x) {
  require(is_float_matrix(x), op::RowReduce::kTraits, "a float matrix", {x});
  return emit(reduce, {x}, {full_precision(x.dtype()), {x.rows(), 1}});
}

}  // namespace

std::span<const ScalarInfo> scalar_functions() { return kScalars; }

Value apply_scalar(Scalar function, std::vector<ValueOrNumber> arguments) {
  const ScalarInfo& info = kScalars.at(static_cast<size_t>(function));
  if (std::ssize(arguments) != info.arguments) {
    fail("{} takes {} arguments, but was given {}", info.name, info.arguments, arguments.size());
  }
  const std::optional<Value> simpler = simplified(function, arguments.front(), arguments.back());
  return simpler ? *simpler : emit_primitive(function, arguments);
}

void gradient_rule(const op::Primitive& primitive, Backward& node) {
  std::vector<ValueOrNumber> arguments;
  arguments.reserve(node.inputs());
  for (int i = 0; i < node.inputs(); ++i) {
    arguments.push_back(node.input(i) ? ValueOrNumber(node.input(i)) : primitive.constants.at(i));
  }
  for (int i = 0; i < node.inputs(); ++i) {
    if (!node.wants(i)) continue;
    const Value gradient = chain_rule(primitive.function, arguments, i, node.output(0), node.dy());
    if (gradient) node.give(i, sum_to(gradient, node.gradient_type(i)));
  }
}

Value constant(Graph& graph, const TensorType& type, double number) {
  const Value result = graph.declare(type);
  require(is_float(type.dtype), {"constant"}, "a float type", {result});
  graph.append(op::Primitive{Scalar::identity, {number}}, {Value{}}, {result});
  return result;
}

Value broadcast(Value x, const TensorType& type) {
  require(is_float(type.dtype) && broadcasts_to(x, type.rows(), type.columns()), {"broadcast"},
          "a float tensor of the new shape, or of one row or column of it", {x});
  return x.type() == type ? x : emit(op::Primitive{Scalar::identity}, {x}, type);
}

Value row_sum(Value x) { return reduce_rows({}, x); }
Value row_max(Value x) { return reduce_rows({.is_max = true}, x); }
Value row_mean(Value x) { return row_sum(x) / static_cast<double>(x.columns()); }

void gradient_rule(const op::RowReduce& reduce, Backward& node) {
  if (!reduce.is_max) return node.give(0, broadcast(node.dy(), node.gradient_type(0)));
  // Elements that tie, as many do in 16 bits, share the gradient.
  const Value is_largest = 1 - greater(node.output(0), node.input(0));
  const Value share = node.dy() / row_sum(is_largest);
  node.give(0, cast(is_largest * share, node.gradient_type(0).dtype));
}

Value softmax(Value x) {
  const Value exponentials = exp(x - stop_gradient(row_max(x)));
  return cast(exponentials / row_sum(exponentials), x.dtype());
}

std::vector<Value> split(Value x, std::span<const int64_t> widths) {
  require(is_float_matrix(x) && std::reduce(widths.begin(), widths.end()) == x.columns(), op::Split::kTraits,
          "a float matrix that the widths add up to", {x});
  if (widths.size() == 1) return {x};
  std::vector<Value> parts;
  for (const int64_t width : widths) parts.push_back(x.graph().declare({x.dtype(), {x.rows(), width}}));
  x.graph().append(op::Split{}, {x}, parts);
  return parts;
}

void gradient_rule(const op::Split&, Backward& node) {
  std::vector<Value> parts;
  parts.reserve(node.outputs());
  for (int i = 0; i < node.outputs(); ++i) {
    parts.push_back(node.dy(i) ? node.dy(i) : constant(node.input(0).graph(), node.output(i).type(), 0));
  }
  node.give(0, cast(concat(parts), node.gradient_type(0).dtype));
}

Value slice(Value x, int64_t first_column, int64_t columns) {
  require(first_column >= 0 && columns > 0 && first_column + columns <= x.columns(), {"slice"},
          "columns within the matrix", {x});
  std::vector widths{first_column, columns, x.columns() - first_column - columns};
  std::erase(widths, 0);
  return split(x, widths)[first_column > 0 ? 1 : 0];
}

Value concat(std::span<const Value> parts) {
  if (parts.empty()) fail("concat needs at least one part");
  TensorType type{parts.front().dtype(), {parts.front().rows(), 0}};
  for (const Value part : parts) {
    require(is_float_matrix(part) && part.dtype() == type.dtype && part.rows() == type.rows(), op::Concat::kTraits,
            "float matrices of one type and as many rows", {parts.front(), part});
    type.shape[1] += part.columns();
  }
  return parts.size() == 1 ? parts.front() : emit(op::Concat{}, {parts.begin(), parts.end()}, type);
}

void gradient_rule(const op::Concat&, Backward& node) {
  std::vector<int64_t> widths(node.inputs());
  for (int i = 0; i < node.inputs(); ++i) widths[i] = node.input(i).columns();
  for (int i = 0; const Value part : split(node.dy(), widths)) {
    node.give(i, cast(part, node.gradient_type(i).dtype));
    ++i;
  }
}

}  // namespace whelp
