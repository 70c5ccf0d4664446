#include "models/families/shared/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "core/rotation.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr const char* kOriginalContext = "original_max_position_embeddings";

void check_at_least_one(std::string_view name, double value) {
  if (!(value >= 1 && std::isfinite(value))) refuse("{} must be at least 1, not {}", name, value);
}

Rope::Llama3Scaling read_llama3_scaling(ConfigReader& file, const json& parameters, int64_t context) {
  const auto required = [&](const char* key) {
    if (!parameters.contains(key)) refuse("the RoPE scaling of type \"llama3\" lacks {}", key);
    return read_number(parameters, key, 0);
  };
  const Rope::Llama3Scaling scaling{required("factor"), required("low_freq_factor"), required("high_freq_factor"),
                                    read_size(parameters, kOriginalContext, context)};
  const auto [factor, low, high, original_context] = scaling;
  check_at_least_one("the RoPE scaling's factor", factor);
  if (!(low > 0 && high > low && std::isfinite(high))) {
    refuse("low_freq_factor must be above 0 and below high_freq_factor, but they are {} and {}", low, high);
  }
  check_range(kOriginalContext, original_context, kMaxContext);
  file.expect(kOriginalContext, {original_context});
  file.write("rope_scaling", {{"rope_type", "llama3"},
                              {"factor", factor},
                              {"low_freq_factor", low},
                              {"high_freq_factor", high},
                              {kOriginalContext, original_context}});
  return scaling;
}

}  // namespace

std::vector<double> Rope::frequencies(int64_t head_size) const {
  std::vector<double> radians = geometric_frequencies(head_size / 2, theta);
  if (!scaling) return radians;
  const auto [factor, low, high, context] = *scaling;
  for (double& frequency : radians) {
    const double turns = frequency * static_cast<double>(context) / (2 * std::numbers::pi);
    frequency *= std::lerp(1 / factor, 1.0, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
  return radians;
}

// transformers 4 has rope_theta and rope_scaling, and 5 has both in rope_parameters. whelp writes the older form, which
// every version reads.
Rope read_rope(ConfigReader& file, int64_t context, double default_theta) {
  const char* key = member(file.file(), "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const json& parameters = member(file.file(), key);
  if (!parameters.is_null() && !parameters.is_object()) refuse("{} cannot be {}", key, excerpt(parameters));
  if (const json& newer = member(file.file(), "rope_parameters"); !newer.empty() && newer != parameters) {
    refuse("rope_scaling and rope_parameters differ; keep one of them");
  }
  Rope rope{read_number(parameters, "rope_theta", file.number("rope_theta", default_theta))};
  check_at_least_one("rope_theta", rope.theta);
  file.write("rope_theta", rope.theta);

  const json& type = member(parameters, parameters.contains("rope_type") ? "rope_type" : "type");
  if (type == "llama3") {
    rope.scaling = read_llama3_scaling(file, parameters, context);
  } else if (!type.is_null() && type != "default") {
    refuse(R"({} has the type {}, but whelp computes only with "default" and "llama3")", key, excerpt(type));
  }
  constexpr std::array<std::string_view, 8> kKnown{
      "rope_type",        "type",           "rope_theta",           "factor", "low_freq_factor",
      "high_freq_factor", kOriginalContext, "partial_rotary_factor"};
  for (const auto& item : parameters.items()) {
    if (std::ranges::find(kKnown, item.key()) != kKnown.end()) continue;
    refuse("{} has the setting {}, which whelp does not know", key, quote(item.key()));
  }
  for (const json* place : {&file.file(), &parameters}) expect_setting(*place, "partial_rotary_factor", {1, nullptr});
  file.expect("rope_interleaved", {false});
  return rope;
}

}  // namespace whelp
