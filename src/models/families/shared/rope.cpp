#include "models/families/shared/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <numbers>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/rotation.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kRotatedShare = "partial_rotary_factor";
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

double yarn_attention_factor(double factor, double weight = 1) { return 1 + 0.1 * weight * std::log(factor); }

// Reading.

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

int64_t Rope::rotated_size(int64_t head_size) const {
  return static_cast<int64_t>(static_cast<double>(head_size) * rotated_share);
}

std::vector<double> Rope::frequencies(int64_t head_size) const {
  std::vector<double> radians = geometric_frequencies(rotated_size(head_size) / 2, theta);
  std::visit([&](const auto& kind) { slow_down(radians, kind, theta); }, scaling);
  return radians;
}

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

void add_gguf_divisors(GgufLayout& layout, const Rope& rope, int64_t head_size) {
  constexpr double kNeverTurns = 1e30;
  std::vector<double>& divisors = layout.constants["rope_freqs.weight"] = Rope{rope.theta}.frequencies(head_size);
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
