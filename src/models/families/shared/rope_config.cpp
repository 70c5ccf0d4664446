// The part of rope.h that reads a config.json.

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/families/shared/rope.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kRotatedShare = "partial_rotary_factor";

double at_least_one(std::string_view name, double value) {
  if (!(value >= 1 && std::isfinite(value))) refuse("{} must be at least 1, not {}", name, value);
  return value;
}

/// One object of RoPE's settings, which a refusal calls `name`.
class Parameters {
 public:
  Parameters(std::string name, json values, std::vector<const char*> family_keys = {})
      : name_(std::move(name)), values_(std::move(values)), family_keys_(std::move(family_keys)) {
    if (!values_.is_null() && !values_.is_object()) refuse("{} cannot be {}", name_, excerpt(values_));
  }

  [[nodiscard]] const json& values() const { return values_; }
  [[nodiscard]] bool has(const char* key) const { return !member(values_, key).is_null(); }
  [[nodiscard]] const json& type() const { return member(values_, has("rope_type") ? "rope_type" : "type"); }
  [[nodiscard]] bool is_scaled() const { return !type().is_null() && type() != "default"; }

  [[nodiscard]] double theta(double otherwise) const {
    return at_least_one("rope_theta", read_number(values_, "rope_theta", otherwise));
  }

  [[nodiscard]] double required(const char* key) const {
    if (!has(key)) refuse("the RoPE scaling of type {} lacks {}", excerpt(type()), key);
    return read_number(values_, key, 0);
  }

  [[nodiscard]] double factor() const { return at_least_one("the RoPE scaling's factor", required("factor")); }

  [[nodiscard]] double positive(const char* key, double otherwise) const {
    const double value = has(key) ? required(key) : otherwise;
    if (!(value > 0 && std::isfinite(value))) refuse("{} must be above 0, not {}", key, value);
    return value;
  }

  /// Those of the keys that it has.
  [[nodiscard]] json picked(const std::vector<const char*>& keys) const {
    json some = json::object();
    for (const char* key : keys) {
      if (has(key)) some[key] = values_[key];
    }
    return some;
  }

  /// Refuses keys beyond those that any type may have and its `own`.
  void allow(std::initializer_list<std::string_view> own) const {
    const std::initializer_list<std::string_view> usual{"rope_type", "type",           "rope_theta",
                                                        "factor",    kOriginalContext, kRotatedShare};
    for (const auto& item : values_.items()) {
      if (std::ranges::count(usual, item.key()) + std::ranges::count(own, item.key()) > 0) continue;
      if (std::ranges::count(family_keys_, item.key()) > 0) continue;
      refuse("{} has the setting {}, which whelp does not know", name_, quote(item.key()));
    }
  }

  [[noreturn]] void refuse_type(std::string_view known) const {
    refuse("{} has the type {}, but whelp computes this family only with {}", name_, excerpt(type()), known);
  }

 private:
  std::string name_;
  json values_;
  std::vector<const char*> family_keys_;
};

// transformers 4 has rope_theta and rope_scaling, and 5 has both in rope_parameters. whelp writes the older form, which
// every version reads.
Parameters parameters_in(const ConfigReader& file, const RopeDefaults& defaults) {
  const char* key = member(file.file(), "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const json& given = member(file.file(), key);
  const bool takes_default = given.is_null() && defaults.parameters != nullptr;
  Parameters parameters(key, takes_default ? json::parse(defaults.parameters) : given, defaults.own_keys);
  if (const json& newer = member(file.file(), "rope_parameters"); !newer.empty() && newer != parameters.values()) {
    refuse("rope_scaling and rope_parameters differ; keep one of them");
  }
  return parameters;
}

int64_t read_original_context(const ConfigReader& file, const Parameters& parameters, int64_t context) {
  const int64_t original = read_size(parameters.values(), kOriginalContext, context);
  check_range(kOriginalContext, original, kMaxContext);
  file.expect(kOriginalContext, {original});
  return original;
}

void read_llama3(ConfigReader& file, const Parameters& parameters, int64_t context, Rope& rope) {
  parameters.allow({"low_freq_factor", "high_freq_factor"});
  const Rope::Llama3 llama3{parameters.factor(), parameters.required("low_freq_factor"),
                            parameters.required("high_freq_factor"), read_original_context(file, parameters, context)};
  const auto [factor, low, high, original_context] = llama3;
  if (!(low > 0 && high > low && std::isfinite(high))) {
    refuse("low_freq_factor must be above 0 and below high_freq_factor, but they are {} and {}", low, high);
  }
  rope.scaling = llama3;
  file.write("rope_scaling", {{"rope_type", "llama3"},
                              {"factor", factor},
                              {"low_freq_factor", low},
                              {"high_freq_factor", high},
                              {kOriginalContext, original_context}});
}

void read_yarn(ConfigReader& file, const Parameters& parameters, int64_t context, Rope& rope) {
  parameters.allow({"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"});
  const Rope::Yarn yarn{parameters.factor(), read_original_context(file, parameters, context),
                        parameters.positive("beta_fast", Rope::Yarn{}.beta_fast),
                        parameters.positive("beta_slow", Rope::Yarn{}.beta_slow),
                        read_flag(parameters.values(), "truncate", true)};
  if (rope.theta == 1) refuse("YaRN needs a rope_theta above 1");
  const auto weighted = [&](const char* key) {
    return yarn_attention_factor(yarn.factor, parameters.positive(key, 1));
  };
  const bool has_weights = parameters.has("mscale") && parameters.has("mscale_all_dim");
  rope.scaling = yarn;
  rope.attention_factor =
      parameters.positive("attention_factor", has_weights ? weighted("mscale") / weighted("mscale_all_dim")
                                                          : yarn_attention_factor(yarn.factor));
  json written =
      parameters.picked({"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"});
  written.update({{"rope_type", "yarn"}, {"factor", yarn.factor}, {kOriginalContext, yarn.original_context}});
  file.write("rope_scaling", written);
}

Rope read_unscaled(ConfigReader& file, const Parameters& parameters, const char* theta_key, double default_theta) {
  const Rope rope{parameters.theta(file.number(theta_key, default_theta))};
  file.write(theta_key, rope.theta);
  file.expect("rope_interleaved", {false});
  if (!parameters.is_scaled()) parameters.allow({"low_freq_factor", "high_freq_factor"});  // which then do nothing
  return rope;
}

void expect_whole_heads(const ConfigReader& file, const Parameters& parameters) {
  for (const json* place : {&file.file(), &parameters.values()}) expect_setting(*place, kRotatedShare, {1, nullptr});
}

double read_rotated_share(ConfigReader& file, const Parameters& parameters, double otherwise) {
  const double share = parameters.positive(kRotatedShare, read_number(file.file(), kRotatedShare, otherwise));
  if (share > 1) refuse("{} must be at most 1, not {}", kRotatedShare, share);
  file.expect(kRotatedShare, {share});
  file.write(kRotatedShare, share);
  return share;
}

Rope read_scaled(ConfigReader& file, const Parameters& parameters, int64_t context, double default_theta) {
  Rope rope = read_unscaled(file, parameters, "rope_theta", default_theta);
  if (parameters.type() == "linear") {
    parameters.allow({});
    rope.scaling = Rope::Linear{parameters.factor()};
    file.write("rope_scaling", {{"rope_type", "linear"}, {"factor", parameters.factor()}});
  } else if (parameters.type() == "llama3") {
    read_llama3(file, parameters, context, rope);
  } else if (parameters.type() == "yarn") {
    read_yarn(file, parameters, context, rope);
  } else if (parameters.is_scaled()) {
    parameters.refuse_type(R"("default", "linear", "llama3" and "yarn")");
  }
  return rope;
}

std::vector<double> read_factors(const Parameters& parameters, const char* key) {
  const json& list = member(parameters.values(), key);
  const auto is_positive = [](const json& factor) { return factor.is_number() && factor > 0; };
  if (!list.is_array() || !std::ranges::all_of(list, is_positive)) {
    refuse("{} must be a list of numbers above 0, not {}", key, excerpt(list));
  }
  return list.get<std::vector<double>>();
}

void read_long(ConfigReader& file, const Parameters& parameters, Rope& rope) {
  parameters.allow({"short_factor", "long_factor", "attention_factor"});
  // The one beside the parameters counts, even if it is only the default.
  const int64_t original = file.size(kOriginalContext, kPhiContext);
  check_range(kOriginalContext, original, kMaxContext);
  if (original < 2) refuse("{} must be at least 2, not {}", kOriginalContext, original);
  expect_setting(parameters.values(), kOriginalContext, {original});
  rope.scaling =
      Rope::Long{read_factors(parameters, "short_factor"), read_factors(parameters, "long_factor"), original};

  const double longest = read_size(file.file(), "max_position_embeddings", kPhiContext);
  const double factor = std::max(parameters.positive("factor", longest / static_cast<double>(original)), 1.0);
  rope.attention_factor = parameters.positive("attention_factor", std::sqrt(1 + std::log(factor) / std::log(original)));
  json written = parameters.picked({"short_factor", "long_factor", "factor", "attention_factor"});
  written["type"] = "longrope";
  // A run that lengthens the context must not change what follows from it.
  if (member(file.written(), "max_position_embeddings") != longest) written["factor"] = factor;
  file.write("rope_scaling", written);
}

Rope read_as_in_phi(ConfigReader& file, const Parameters& parameters, double default_theta) {
  Rope rope = read_unscaled(file, parameters, "rope_theta", default_theta);
  rope.rotated_share = read_rotated_share(file, parameters, 1);
  // The first checkpoints have the other two names for it.
  if (parameters.type() == "longrope" || parameters.type() == "su" || parameters.type() == "yarn") {
    read_long(file, parameters, rope);
  } else if (parameters.is_scaled()) {
    parameters.refuse_type(R"("default" and "longrope")");
  }
  return rope;
}

/// Those for full attention, and those for sliding windows.
std::pair<Parameters, Parameters> by_layer_type(const json& values) {
  const Parameters both("rope_parameters", values);
  for (const auto& item : both.values().items()) {
    if (item.key() == "full_attention" || item.key() == "sliding_attention") continue;
    refuse("rope_parameters has the setting {}, which is no type of layer that whelp knows", quote(item.key()));
  }
  const auto of_type = [&](const char* type) {
    return Parameters(fmt::format("rope_parameters.{}", type), member(both.values(), type));
  };
  return {of_type("full_attention"), of_type("sliding_attention")};
}

Rope read_proportional(const Parameters& parameters, double default_theta) {
  parameters.allow({});
  Rope rope{parameters.theta(default_theta)};
  if (!parameters.is_scaled()) {
    expect_setting(parameters.values(), kRotatedShare, {1, nullptr});
    return rope;
  }
  if (parameters.type() != "proportional") parameters.refuse_type(R"("default" and "proportional")");
  const double share = parameters.positive(kRotatedShare, 1);
  if (share > 1) refuse("{} must be at most 1, not {}", kRotatedShare, share);
  rope.scaling = Rope::Proportional{parameters.has("factor") ? parameters.factor() : 1, share};
  return rope;
}

}  // namespace

Rope read_rope(ConfigReader& file, int64_t context, const RopeDefaults& defaults) {
  const Parameters parameters = parameters_in(file, defaults);
  if (defaults.as_in_phi) return read_as_in_phi(file, parameters, defaults.theta);
  Rope rope = read_scaled(file, parameters, context, defaults.theta);
  if (defaults.rotated_share == 0) {
    expect_whole_heads(file, parameters);
  } else {
    rope.rotated_share = read_rotated_share(file, parameters, defaults.rotated_share);
  }
  if (json kept = parameters.picked(defaults.own_keys); !kept.empty()) {
    kept.update(file.written().value("rope_scaling", json{{"rope_type", "default"}}));
    file.write("rope_scaling", kept);
  }
  return rope;
}

void check_rope(const Rope& rope, int64_t head_size) {
  const int64_t size = rope.rotated_size(head_size);
  if (size == 0 || size % 2 != 0) {
    refuse("{} is {}, which does not give an even number of a head's {} columns", kRotatedShare, rope.rotated_share,
           head_size);
  }
  const auto* factors = std::get_if<Rope::Long>(&rope.scaling);
  if (factors != nullptr &&
      (std::ssize(factors->short_factors) != size / 2 || std::ssize(factors->long_factors) != size / 2)) {
    refuse("short_factor and long_factor must have {} numbers each, one for each pair that rotates", size / 2);
  }
}

LayerRopes read_layer_ropes(ConfigReader& file, int64_t context, double full_theta, double sliding_theta) {
  const json& both = member(file.file(), "rope_parameters");
  const auto [newer, sliding] = by_layer_type(both);
  const Parameters older("rope_scaling", member(file.file(), "rope_scaling"));
  if (!older.values().empty() && !both.empty()) refuse("keep only one of rope_scaling and rope_parameters");
  const Parameters full = older.values().empty() ? newer : older;
  // In these families transformers overlooks both `truncate` and `type`.
  expect_setting(full.values(), "truncate", {true});
  if (full.is_scaled() && !full.has("rope_type")) refuse("the RoPE scaling must name its type as rope_type");

  if (sliding.is_scaled()) sliding.refuse_type(R"("default")");
  expect_whole_heads(file, full);
  expect_whole_heads(file, sliding);
  return {read_scaled(file, full, context, full_theta),
          read_unscaled(file, sliding, "rope_local_base_freq", sliding_theta)};
}

LayerRopes read_proportional_ropes(ConfigReader& file, double full_theta, double sliding_theta) {
  json both = member(file.file(), "rope_parameters");
  if (both.is_null()) {
    both = {{"full_attention", {{"rope_type", "proportional"}, {kRotatedShare, 0.25}, {"rope_theta", full_theta}}},
            {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", sliding_theta}}}};
  }
  for (const char* key : {"rope_scaling", kRotatedShare}) file.expect(key, {nullptr});
  const auto [full, sliding] = by_layer_type(both);
  if (sliding.is_scaled()) sliding.refuse_type(R"("default")");
  file.write("rope_parameters", both);
  return {read_proportional(full, full_theta), read_proportional(sliding, sliding_theta)};
}

}  // namespace whelp
