#include <fmt/format.h>

#include <utility>

#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"
#include "device/formula_call.h"

namespace whelp::webgpu {
namespace {

using Access = FormulaCall::Access;

const char* expression_of(Scalar function) {
  switch (function) {
    case Scalar::identity:
    case Scalar::stop_gradient: return "v{0}";
    case Scalar::add: return "v{0} + v{1}";
    case Scalar::subtract: return "v{0} - v{1}";
    case Scalar::multiply: return "v{0} * v{1}";
    case Scalar::divide: return "v{0} / v{1}";
    case Scalar::pow: return "power(v{0}, v{1})";
    case Scalar::maximum: return "select(v{0}, v{1}, v{0} <= v{1})";
    case Scalar::minimum: return "select(v{0}, v{1}, v{0} >= v{1})";
    case Scalar::greater: return "select(Vector(), Vector(1.0), v{0} > v{1})";
    case Scalar::where: return "select(v{1}, v{2}, v{0} == Vector())";
    case Scalar::abs: return "abs(v{0})";
    case Scalar::exp: return "exp(v{0})";
    case Scalar::log: return "log(v{0})";
    case Scalar::sqrt: return "sqrt(v{0})";
    case Scalar::rsqrt: return "inverseSqrt(v{0})";
    case Scalar::tanh: return "hyperbolic_tangent(v{0})";
    case Scalar::sigmoid: return "sigmoid(v{0})";
    case Scalar::erf: return "error_function(v{0})";
    case Scalar::sin: return "sin(within_a_turn(v{0}))";
    case Scalar::cos: return "cos(within_a_turn(v{0}))";
  }
  return "";
}

/// The kernel of a formula for one run of its rows, or of its vectors if it is flat. Sizes and constants are
/// parameters, so one pipeline serves every layer.
class Generator {
 public:
  Generator(const FormulaCall& call, const Run& run, int64_t lanes) : call_(call), run_(run), lanes_(lanes) {
    const int64_t vectors = call.is_flat ? run.count : call.columns / lanes;
    const int64_t count = call.is_flat ? vectors : run.count * vectors;
    kernel_ = {.shader = "formula",
               .constants = {{"VECTORIZED", lanes > 1}},
               .parameters = {{"count", count}, {"vectors", vectors}},
               .workgroups = ceil_div(count, 256)};
  }

  Kernel generate(const Formula& formula, const Instruction& instruction) && {
    int value = 0;
    const auto define = [&](const std::string& expression) {
      body_ += fmt::format("  let v{} = {};\n", value++, expression);
    };
    for (const Access& read : call_.reads) define(load(read, instruction.inputs[read.operand]));
    for (const double constant : formula.constants) define(fmt::format("Vector({})", parameter("f32", constant)));
    for (const auto& [function, arguments] : formula.steps) {
      define(fmt::format(fmt::runtime(expression_of(function)), arguments.front(), arguments[arguments.size() / 2],
                         arguments.back()));
    }
    for (size_t i = 0; const Access& write : call_.writes) {
      const std::string name =
          bind("write", fmt::format("y{}", write.operand), "Vector", run_.of(instruction.outputs[write.operand]));
      body_ += fmt::format("  store_{}({}, v{});\n", name, place_of(write), formula.writes[i++].value);
    }
    kernel_.generated += "fn compute(row: u32, vector: u32) {\n" + body_ + "}\n";
    return std::move(kernel_);
  }

 private:
  std::string parameter(const char* type, Number number) {
    const std::string name = fmt::format("n{}", kernel_.parameters.size());
    kernel_.parameters[name] = number;
    kernel_.generated += fmt::format("#parameter {}: {}\n", name, type);
    return "p." + name;
  }

  std::string bind(const char* directive, std::string name, const char* type, const Slice& slice) {
    if (kernel_.buffers.emplace(name, slice).second) {
      kernel_.generated += fmt::format("#{} {}: {}\n", directive, name, type);
    }
    return name;
  }

  std::string place_of(const Access& access) {
    if (call_.is_flat) return "vector";
    const std::string stride = parameter("u32", access.row_stride / lanes_);
    return fmt::format("row * {} + {} + vector", stride, parameter("u32", access.first / lanes_));
  }

  std::string load(const Access& read, const Operand& operand) {
    const std::string name = fmt::format("x{}", read.operand);
    const Slice slice = read.row_stride == 0 ? whole(operand) : run_.of(operand);
    if (!read.is_splat) return fmt::format("load_{}({})", bind("read", name, "Vector", slice), place_of(read));
    const Slice aligned = slice.aligned();
    bind("read", name, read.dtype == DType::f16 ? "f16" : "f32", aligned);
    return fmt::format("Vector(f32({}[{} + row * {}u]))", name, parameter("u32", aligned.elements() - slice.elements()),
                       read.row_stride);
  }

  const FormulaCall& call_;
  Run run_;
  int64_t lanes_;
  Kernel kernel_;
  std::string body_;
};

}  // namespace

void lower(Lowering& out, const op::Elementwise& elementwise, const Instruction& call) {
  for (const Formula& formula : elementwise.formulas) {
    const FormulaCall layout(formula, call);
    const int64_t lanes = layout.moves_in_vectors_of(4) ? 4 : 1;
    std::vector<const Operand*> cut;
    cut.reserve(layout.reads.size() + layout.writes.size());
    for (const Access& read : layout.reads) cut.push_back(read.row_stride == 0 ? nullptr : &call.inputs[read.operand]);
    for (const Access& write : layout.writes) cut.push_back(&call.outputs[write.operand]);
    for (const Run& run : runs(layout.is_flat ? layout.columns / lanes : layout.rows, cut)) {
      out.kernels.push_back(Generator(layout, run, lanes).generate(formula, call));
    }
  }
}

void lower(Lowering& out, const op::RowReduce& reduce, const Instruction& call) {
  const Operand& x = call.inputs[0];
  const Operand& y = call.outputs[0];
  for (const Run& rows : runs(x.rows(), {&x, &y})) {
    Kernel& kernel = out.kernels.emplace_back(row_kernel("row_reduce", rows, x.columns()));
    kernel.constants["IS_MAX"] = reduce.is_max;
    kernel.buffers = {{"x", rows.of(x)}, {"results", rows.of(y)}};
  }
}

}  // namespace whelp::webgpu
