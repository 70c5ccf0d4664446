// The part of rope.h that reads a GGUF file.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "core/rotation.h"
#include "io/json.h"
#include "models/families/shared/rope.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kGgufOriginalContext = "rope.scaling.original_context_length";

double theta_of(const GgufKeys& keys) { return keys.number("rope.freq_base", Rope{}.theta); }

double factor_of(GgufKeys& keys) {
  const double older = keys.number(keys.take("rope.scale_linear"), 0);
  const double factor = keys.number(keys.take("rope.scaling.factor"), older);
  return factor == 0 || keys.at("rope.scaling.type") == "none" ? 1 : factor;
}

/// Readers multiply it by the whole and round down, which must give the part again.
double share_of(int64_t part, int64_t whole) {
  const double share = static_cast<double>(part) / static_cast<double>(whole);
  return static_cast<int64_t>(share * static_cast<double>(whole)) == part ? share : std::nextafter(share, 2.0);
}

/// Only the divisors of Llama 3's scaling are in the file. The share of its frequency that a pair keeps is a clamped
/// line in its turns, so the two neighbours between which it falls fastest lie on that line.
json llama3_scaling(const GgufKeys& keys, const std::vector<double>& divisors) {
  const int context = keys.size(kGgufOriginalContext, Rope::Llama3{}.original_context);  // any gives the same line
  const double factor = divisors.back();
  const std::vector<double> radians = geometric_frequencies(std::ssize(divisors), theta_of(keys));
  const auto turns = [&](size_t pair) { return radians[pair] * context / (2 * std::numbers::pi); };
  const auto kept = [&](size_t pair) { return (factor / divisors[pair] - 1) / (factor - 1); };
  double slope = 0;
  double low = 0;
  for (size_t pair = 1; pair < divisors.size(); ++pair) {
    if (const double own = (kept(pair - 1) - kept(pair)) / (turns(pair - 1) - turns(pair)); own > slope) {
      slope = own;
      low = turns(pair) - kept(pair) / slope;
    }
  }
  if (slope == 0) return {{"rope_type", "linear"}, {"factor", factor}};
  // The divisors are f32, whose noise would show in a saved config.
  const auto tidy = [](double value) {
    const double near = std::round(value);
    return std::abs(value - near) < 1e-5 * near ? near : value;
  };
  return {{"rope_type", "llama3"},
          {"factor", factor},
          {"low_freq_factor", tidy(low)},
          {"high_freq_factor", tidy(low + 1 / slope)},
          {kOriginalContext, context}};
}

json yarn_scaling(GgufKeys& keys, double factor, int original_context) {
  const double weight = keys.number(keys.take("rope.scaling.yarn_log_multiplier"), 0);
  const double own = keys.number("rope.scaling.attn_factor", 1) / yarn_attention_factor(factor, weight);
  json scaling{{"rope_type", "yarn"}, {"factor", factor}, {kOriginalContext, original_context}};
  if (own != 1) scaling["attention_factor"] = own * yarn_attention_factor(factor);
  return scaling;
}

json scaling_of(GgufKeys& keys, int original_context) {
  const json& type = keys.at(keys.take("rope.scaling.type"));
  const double factor = factor_of(keys);
  if (!type.is_null() && type != "none" && type != "linear" && type != "yarn" && type != "longrope") {
    refuse("the RoPE scaling has the type {}, which whelp does not know", excerpt(type));
  }
  // A tensor that is not read here is refused as one that has no place.
  if (type == "yarn") return yarn_scaling(keys, factor, original_context);
  if (factor != 1) return {{"rope_type", "linear"}, {"factor", factor}};
  if (keys.has_tensor("rope_factors_short.weight")) {
    return {{"rope_type", "longrope"},
            {"short_factor", keys.constant("rope_factors_short.weight")},
            {"long_factor", keys.constant(keys.take("rope_factors_long.weight"))},
            {"attention_factor", keys.number("rope.scaling.attn_factor", 1)}};
  }
  const std::vector<double> divisors = keys.constant(kGgufDivisors);
  if (std::ranges::all_of(divisors, [](double divisor) { return divisor == 1; })) {
    keys.take(kGgufDivisors);
    return nullptr;
  }
  json scaling = llama3_scaling(keys, divisors);
  if (std::ranges::count(divisors, divisors.back()) == std::ssize(divisors)) keys.take(kGgufDivisors);
  return scaling;
}

}  // namespace

json rope_from_gguf(GgufKeys& keys, int head_size) {
  const int original = keys.size(keys.take(kGgufOriginalContext), keys.size("context_length"));
  const int rotated = keys.size("rope.dimension_count", head_size);
  json config{{"rope_theta", theta_of(keys)},
              {"rope_scaling", scaling_of(keys, original)},
              {"partial_rotary_factor", share_of(rotated, std::max(head_size, 1))}};
  if (member(config["rope_scaling"], "rope_type") == "longrope") config[kOriginalContext] = original;
  return config;
}

json proportional_rope_from_gguf(GgufKeys& keys) {
  if (factor_of(keys) != 1) refuse("whelp cannot scale a proportional RoPE by rope.scaling.factor");
  const std::vector<double> divisors = keys.constant(kGgufDivisors);
  if (divisors.empty()) refuse("it has no tensor '{}'", kGgufDivisors);
  const int64_t turning = std::ranges::count_if(divisors, [](double divisor) { return divisor < kNeverTurns / 2; });
  json parameters{{"rope_type", "proportional"},
                  {"rope_theta", theta_of(keys)},
                  {"partial_rotary_factor", share_of(turning, std::ssize(divisors))}};
  if (divisors.front() != 1) parameters["factor"] = divisors.front();
  return parameters;
}

}  // namespace whelp
