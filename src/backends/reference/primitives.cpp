#include <cmath>
#include <numeric>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

double evaluate(Scalar function, double a, double b, double c) {
  switch (function) {
    case Scalar::identity:
    case Scalar::stop_gradient: return a;
    case Scalar::add: return a + b;
    case Scalar::subtract: return a - b;
    case Scalar::multiply: return a * b;
    case Scalar::divide: return a / b;
    case Scalar::pow: return std::pow(a, b);
    case Scalar::maximum: return a > b || std::isnan(a) ? a : b;
    case Scalar::minimum: return a < b || std::isnan(a) ? a : b;
    case Scalar::greater: return a > b ? 1 : 0;
    case Scalar::where: return a != 0 ? b : c;
    case Scalar::abs: return std::abs(a);
    case Scalar::exp: return std::exp(a);
    case Scalar::log: return std::log(a);
    case Scalar::sqrt: return std::sqrt(a);
    case Scalar::rsqrt: return 1 / std::sqrt(a);
    case Scalar::tanh: return std::tanh(a);
    case Scalar::sigmoid: return 1 / (1 + std::exp(-a));
    case Scalar::erf: return std::erf(a);
    case Scalar::sin: return std::sin(a);
    case Scalar::cos: return std::cos(a);
  }
  return a;
}

void evaluate(const Formula& formula, const std::vector<Array>& inputs, std::vector<Array>& outputs) {
  std::vector<double> values;
  for (int64_t r = 0; r < outputs[0].rows; ++r) {
    for (int64_t c = 0; c < formula.columns; ++c) {
      values.clear();
      for (const auto& [operand, first_column] : formula.reads) {
        const Array& x = inputs[operand];
        values.push_back(x(x.rows == 1 ? 0 : r, x.columns == 1 ? 0 : first_column + c));
      }
      values.insert(values.end(), formula.constants.begin(), formula.constants.end());
      for (const auto& [function, arguments] : formula.steps) {
        const auto argument = [&](size_t index) { return index < arguments.size() ? values[arguments[index]] : 0; };
        values.push_back(evaluate(function, argument(0), argument(1), argument(2)));
      }
      for (const Formula::Write& write : formula.writes) {
        outputs[write.operand](r, write.first_column + c) = values[write.value];
      }
    }
  }
}

}  // namespace

void run(const op::Elementwise& elementwise, const Instruction& call) {
  std::vector<Array> inputs;
  std::ranges::transform(call.inputs, std::back_inserter(inputs), load);
  std::vector<Array> outputs(call.outputs.begin(), call.outputs.end());
  for (const Formula& formula : elementwise.formulas) evaluate(formula, inputs, outputs);
  for (size_t i = 0; i < outputs.size(); ++i) store(outputs[i], call.outputs[i]);
}

void run(const op::RowReduce& reduce, const Instruction& call) {
  const Array x = load(call.inputs[0]);
  Array y(call.outputs[0]);
  for (int64_t r = 0; r < x.rows; ++r) {
    const auto row = std::span(x.values).subspan(r * x.columns, x.columns);
    y[r] = reduce.is_max ? std::ranges::max(row) : std::reduce(row.begin(), row.end());
  }
  store(y, call.outputs[0]);
}

}  // namespace whelp::reference
