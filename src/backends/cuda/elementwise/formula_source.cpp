#include "backends/cuda/elementwise/formula_source.h"

#include <fmt/format.h>

#include <bit>
#include <utility>

#include "core/error.h"

namespace whelp::cuda {
namespace {

constexpr std::pair<std::string_view, std::string_view> kPrelude[]{
#include "formula_prelude.inc"
};

const char* expression_of(Scalar function) {
  switch (function) {
    case Scalar::identity:
    case Scalar::stop_gradient: return "v{0}";
    case Scalar::add: return "v{0} + v{1}";
    case Scalar::subtract: return "v{0} - v{1}";
    case Scalar::multiply: return "v{0} * v{1}";
    case Scalar::divide: return "v{0} / v{1}";
    case Scalar::pow: return "powf(v{0}, v{1})";
    case Scalar::maximum: return "v{0} > v{1} || v{0} != v{0} ? v{0} : v{1}";
    case Scalar::minimum: return "v{0} < v{1} || v{0} != v{0} ? v{0} : v{1}";
    case Scalar::greater: return "v{0} > v{1} ? 1.f : 0.f";
    case Scalar::where: return "v{0} != 0 ? v{1} : v{2}";
    case Scalar::abs: return "fabsf(v{0})";
    case Scalar::exp: return "expf(v{0})";
    case Scalar::log: return "logf(v{0})";
    case Scalar::sqrt: return "sqrtf(v{0})";
    case Scalar::rsqrt: return "rsqrtf(v{0})";
    case Scalar::tanh: return "tanhf(v{0})";
    case Scalar::sigmoid: return "__fdividef(1, 1 + __expf(-v{0}))";
    case Scalar::erf: return "erff(v{0})";
    case Scalar::sin: return "sinf(v{0})";
    case Scalar::cos: return "cosf(v{0})";
  }
  return "";
}

std::string_view type_of(const FormulaCall::Access& access) {
  if (access.dtype == DType::f64) fail("device cuda does not compute in f64");
  return format_as(access.dtype);
}

}  // namespace

std::string formula_source(const Formula& formula, const FormulaCall& call) {
  const int lanes = elements_per_thread(call);
  std::string parameters;
  std::string loads;
  std::string steps;
  std::string stores;
  int value = 0;
  const auto define = [&](const std::string& expression) {
    steps += fmt::format("    const float v{} = {};\n", value++, expression);
  };

  for (const FormulaCall::Access& read : call.reads) {
    parameters += fmt::format(", const {0}* x{1}, long long x{1}_stride", type_of(read), value);
    loads += fmt::format("  const auto in{0} = load<{1}>(x{0} + row * x{0}_stride{2});\n", value,
                         read.is_splat ? 1 : lanes, read.is_splat ? "" : " + column");
    define(fmt::format("in{}.at[{}].get()", value, read.is_splat ? "0" : "i"));
  }
  for (const double constant : formula.constants) {
    define(fmt::format("__uint_as_float({:#x}u)", std::bit_cast<uint32_t>(static_cast<float>(constant))));
  }
  for (const auto& [function, arguments] : formula.steps) {
    define(fmt::format(fmt::runtime(expression_of(function)), arguments.front(), arguments[arguments.size() / 2],
                       arguments.back()));
  }
  for (size_t i = 0; i < call.writes.size(); ++i) {
    parameters += fmt::format(", {0}* y{1}, long long y{1}_stride", type_of(call.writes[i]), i);
    loads += fmt::format("  Vector<{}, {}> out{};\n", type_of(call.writes[i]), lanes, i);
    steps += fmt::format("    out{}.at[i].set(v{});\n", i, formula.writes[i].value);
    stores += fmt::format("  store(y{0} + row * y{0}_stride + column, out{0});\n", i);
  }
  return fmt::format(R"({0}
extern "C" __global__ void formula(long long threads, long long columns{1}) {{
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= threads) return;
  const long long row = {3};
  const long long column = thread * {2} - row * columns;
{4}#pragma unroll
  for (int i = 0; i < {2}; ++i) {{
{5}  }}
{6}}}
)",
                     kPrelude[0].second, parameters, lanes,
                     call.is_flat ? "0" : fmt::format("thread * {} / columns", lanes), loads, steps, stores);
}

}  // namespace whelp::cuda
