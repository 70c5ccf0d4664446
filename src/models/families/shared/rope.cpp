#include "models/families/shared/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>

#include "core/rotation.h"

namespace whelp {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// What each scaling does to the plain frequencies.

void slow_down(std::vector<double>& /*radians*/, std::monostate /*none*/, double /*theta*/) {}

void slow_down(std::vector<double>& radians, const Rope::Linear& linear, double /*theta*/) {
  for (double& frequency : radians) frequency /= linear.factor;
}

void slow_down(std::vector<double>& radians, const Rope::Llama3& llama3, double /*theta*/) {
  const auto [factor, low, high, context] = llama3;
  for (double& frequency : radians) {
    const double turns = frequency * static_cast<double>(context) / kTurn;
    frequency *= std::lerp(1 / factor, 1.0, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
}

void slow_down(std::vector<double>& radians, const Rope::Yarn& yarn, double theta) {
  const auto pairs = static_cast<double>(radians.size());
  const auto pair_that_makes = [&](double turns) {
    return pairs * std::log(static_cast<double>(yarn.original_context) / (turns * kTurn)) / std::log(theta);
  };
  const double fast = pair_that_makes(yarn.beta_fast);
  const double slow = pair_that_makes(yarn.beta_slow);
  const double first = std::max(yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn.truncate ? std::ceil(slow) : slow, 2 * pairs - 1);
  const double span = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < radians.size(); ++pair) {
    radians[pair] *= std::lerp(1.0, 1 / yarn.factor, std::clamp((static_cast<double>(pair) - first) / span, 0.0, 1.0));
  }
}

void slow_down(std::vector<double>& radians, const Rope::Long& long_rope, double /*theta*/) {
  std::ranges::transform(radians, long_rope.short_factors, radians.begin(), std::divides{});
}

void slow_down(std::vector<double>& radians, const Rope::Proportional& proportional, double theta) {
  slow_down(radians, Rope::Linear{proportional.factor}, theta);
  const auto turning = static_cast<int64_t>(proportional.share * static_cast<double>(radians.size()));
  std::fill(radians.begin() + turning, radians.end(), 0);
}

// GGUF. llama.cpp scales by one factor in every architecture, and by a divisor for each pair in some.

void add_scaling(GgufLayout& layout, const char* type, double factor) {
  layout.metadata.emplace_back("rope.scaling.type", std::string(type));
  layout.metadata.emplace_back("rope.scaling.factor", static_cast<float>(factor));
}

void add_attention_factor(GgufLayout& layout, int64_t original_context, double factor) {
  layout.metadata.emplace_back("rope.scaling.original_context_length", original_context);
  layout.metadata.emplace_back("rope.scaling.attn_factor", static_cast<float>(factor));
}

void add_yarn(GgufLayout& layout, const Rope::Yarn& yarn, double attention_factor) {
  const Rope::Yarn usual;
  if (yarn.beta_fast != usual.beta_fast || yarn.beta_slow != usual.beta_slow || !yarn.truncate) {
    refuse_gguf(layout.architecture, "a beta_fast, beta_slow or truncate of its own in YaRN");
  }
  add_scaling(layout, "yarn", yarn.factor);
  // llama.cpp multiplies this by the usual one.
  add_attention_factor(layout, yarn.original_context, attention_factor / yarn_attention_factor(yarn.factor));
}

}  // namespace

double yarn_attention_factor(double factor, double weight) { return 1 + 0.1 * weight * std::log(factor); }

int64_t Rope::rotated_size(int64_t head_size) const {
  return static_cast<int64_t>(static_cast<double>(head_size) * rotated_share);
}

std::vector<double> Rope::frequencies(int64_t head_size) const {
  std::vector<double> radians = geometric_frequencies(rotated_size(head_size) / 2, theta);
  std::visit([&](const auto& kind) { slow_down(radians, kind, theta); }, scaling);
  return radians;
}

void set_rope(nn::AttentionOptions& options, const Rope& rope, int64_t head_size) {
  options.rotary_frequencies = rope.frequencies(head_size);
  options.rotary_size = rope.rotated_size(head_size);
  options.rotary_scale = rope.attention_factor;
  options.query_growth = rope.query_growth.factor;
  options.original_context = rope.query_growth.original_context;
  if (const auto* scaling = std::get_if<Rope::Long>(&rope.scaling)) {
    options.original_context = scaling->original_context;
    options.long_frequencies = geometric_frequencies(options.rotary_size / 2, rope.theta);
    std::ranges::transform(options.long_frequencies, scaling->long_factors, options.long_frequencies.begin(),
                           std::divides{});
  }
}

void add_gguf_divisors(GgufLayout& layout, const Rope& rope, int64_t head_size) {
  std::vector<double>& divisors = layout.constants[kGgufDivisors] = Rope{rope.theta}.frequencies(head_size);
  std::ranges::transform(divisors, rope.frequencies(head_size), divisors.begin(),
                         [](double plain, double scaled) { return scaled == 0 ? kNeverTurns : plain / scaled; });
}

void add_gguf_rope(GgufLayout& layout, const Rope& rope, int64_t head_size, bool takes_divisors) {
  layout.metadata.emplace_back("rope.dimension_count", rope.rotated_size(head_size));
  layout.metadata.emplace_back("rope.freq_base", static_cast<float>(rope.theta));
  if (const auto* linear = std::get_if<Rope::Linear>(&rope.scaling)) {
    add_scaling(layout, "linear", linear->factor);
  } else if (const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling)) {
    add_yarn(layout, *yarn, rope.attention_factor);
  } else if (const auto* long_rope = std::get_if<Rope::Long>(&rope.scaling)) {
    add_attention_factor(layout, long_rope->original_context, rope.attention_factor);
    // llama.cpp chooses between the two by the size of its cache, which must change nothing.
    layout.constants["rope_factors_short.weight"] = long_rope->short_factors;
    layout.constants["rope_factors_long.weight"] = long_rope->short_factors;
  } else if (std::holds_alternative<Rope::Llama3>(rope.scaling)) {
    if (!takes_divisors) refuse_gguf(layout.architecture, "Llama 3's RoPE scaling");
    add_gguf_divisors(layout, rope, head_size);
  }
}

}  // namespace whelp
