#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "graph/graph.h"

// What formulas are written in. Each has its gradient, and a chain of them becomes one kernel, which computes in f32.
//
// An argument of one row or of one column is broadcast. The result has the widest type among the arguments that have
// its shape, so an f32 weight or statistic leaves an activation in 16 bits.

namespace whelp {

/// A value or a number.
struct ValueOrNumber {
  ValueOrNumber(Value given) : value(given) {}    // NOLINT(google-explicit-constructor)
  ValueOrNumber(double given) : number(given) {}  // NOLINT(google-explicit-constructor)

  Value value;
  double number = 0;
};

struct ScalarInfo {
  Scalar function;
  std::string_view name;
  int arguments;
  /// In terms of the arguments a, b and c.
  std::string_view meaning;
};
/// In the order of Scalar.
std::span<const ScalarInfo> scalar_functions();

/// At least one argument is a value.
Value apply_scalar(Scalar function, std::vector<ValueOrNumber> arguments);

inline Value operator+(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::add, {a, b}); }
inline Value operator-(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::subtract, {a, b}); }
inline Value operator*(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::multiply, {a, b}); }
inline Value operator/(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::divide, {a, b}); }
inline Value operator-(Value x) { return x * -1; }

inline Value pow(Value base, ValueOrNumber exponent) { return apply_scalar(Scalar::pow, {base, exponent}); }
inline Value maximum(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::maximum, {a, b}); }
inline Value minimum(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::minimum, {a, b}); }
inline Value greater(ValueOrNumber a, ValueOrNumber b) { return apply_scalar(Scalar::greater, {a, b}); }
inline Value where(Value condition, ValueOrNumber yes, ValueOrNumber no) {
  return apply_scalar(Scalar::where, {condition, yes, no});
}
inline Value abs(Value x) { return apply_scalar(Scalar::abs, {x}); }
inline Value exp(Value x) { return apply_scalar(Scalar::exp, {x}); }
inline Value log(Value x) { return apply_scalar(Scalar::log, {x}); }
inline Value sqrt(Value x) { return apply_scalar(Scalar::sqrt, {x}); }
inline Value rsqrt(Value x) { return apply_scalar(Scalar::rsqrt, {x}); }
inline Value tanh(Value x) { return apply_scalar(Scalar::tanh, {x}); }
inline Value sigmoid(Value x) { return apply_scalar(Scalar::sigmoid, {x}); }
inline Value erf(Value x) { return apply_scalar(Scalar::erf, {x}); }
inline Value sin(Value x) { return apply_scalar(Scalar::sin, {x}); }
inline Value cos(Value x) { return apply_scalar(Scalar::cos, {x}); }
inline Value stop_gradient(Value x) { return apply_scalar(Scalar::stop_gradient, {x}); }

inline Value relu(Value x) { return maximum(x, 0); }
/// In this form, a GEMV can take it into its epilogue.
inline Value silu_gate(Value gate, Value up) { return gate * sigmoid(gate) * up; }

Value constant(Graph& graph, const TensorType& type, double number);
Value broadcast(Value x, const TensorType& type);

/// Of each row of a matrix, as f32 [rows, 1].
Value row_sum(Value x);
Value row_max(Value x);
Value row_mean(Value x);
/// Along each row.
Value softmax(Value x);

/// These three are along the columns of matrices.
std::vector<Value> split(Value x, std::span<const int64_t> widths);
Value slice(Value x, int64_t first_column, int64_t columns);
Value concat(std::span<const Value> parts);

}  // namespace whelp
