#include "train/config/architecture_settings.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "models/registry.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"
#include "weights/gguf_mix.h"

namespace whelp {
namespace {

/// Shorter chunks spend their time on the state, and longer ones their memory on the activations.
constexpr int64_t kUsualChunk = 256;
constexpr int64_t kLeastDefaultChunk = 32;

constexpr auto kStateSettings = std::to_array<std::string_view>({"carry_state", "chunk", "state"});

bool takes(const Family& family, std::string_view setting) {
  return family.has_setting(setting) || (family.carries_state && std::ranges::count(kStateSettings, setting) > 0);
}

/// The architecture whose presets it takes.
std::string kind_of(const Family& family) { return architecture_in(read_preset(family.presets.small).values); }

/// The one to suggest for a setting that only some families have: if any has presets of its own, the first such.
const Family& family_with(std::string_view setting) {
  return *std::ranges::max_element(families(), {}, [&](const Family& family) {
    return std::pair(takes(family, setting), kind_of(family) == family.model_type);
  });
}

bool is_set(std::string_view name, const Settings& settings) {
  const Setting& setting = *find_setting(name);
  return setting.get(settings) != setting.initial;
}

void refuse_foreign(const Settings& settings) {
  for (const Setting& setting : settings_table()) {
    if (!is_set(setting.name, settings) || !is_foreign(setting.name, settings)) continue;
    const Family& other = family_with(setting.name);
    refuse("{0} is for {1}, and the model is a {2}: leave it out, or choose a {1}, such as {3}", setting.name,
           other.title, family_of(settings).title,
           kind_of(other) == other.model_type ? option("model", other.presets.small)
                                              : option("architecture", other.model_type));
  }
}

void check_blocks(const Settings& settings, const Family& family) {
  if (find_mix(settings.quant) == nullptr) {
    if (settings.lora == 0 || family.has_setting("quant") || !is_set("quant", settings)) return;
    refuse("{} is for BDH; to freeze a {} in few bits, use {} or {}", option("quant", settings.quant), family.title,
           option("quant", "q8_0"), option("quant", "q4_k_m"));
  }
  if (family.has_setting("quant")) {
    refuse("a {} has low-bit formats of its own: use {} in place of {}", family.title, option("quant", "int8"),
           settings.quant);
  }
  if (settings.lora == 0) {
    refuse("{} freezes the model, so it needs {}; to train all the weights, leave it out and round them with {}",
           option("quant", settings.quant), option("lora", Placeholder{"RANK"}), command("export"));
  }
}

void check_chunks(const Settings& settings) {
  if (settings.carry_state) {
    if (settings.context % settings.chunk == 0) return;
    refuse("context ({}) must be a multiple of chunk ({})", settings.context, settings.chunk);
  }
  for (const std::string_view name : kStateSettings) {
    if (!is_set(name, settings)) continue;
    refuse("{} does nothing without {}: add that, or leave it out", name, option("carry_state", true));
  }
}

int64_t default_chunk(int64_t context) {
  if (context <= kUsualChunk) return context;
  for (int64_t chunk = kUsualChunk; chunk >= kLeastDefaultChunk; --chunk) {
    if (context % chunk == 0) return chunk;
  }
  refuse("no chunk of {} to {} tokens divides a context of {}: set {}, or a context such as {}", kLeastDefaultChunk,
         kUsualChunk, context, option("chunk"), context / kUsualChunk * kUsualChunk);
}

}  // namespace

Family family_named(std::string_view architecture) {
  if (!architecture.starts_with(kDefinedPrefix)) return *find_family(architecture);
  const std::string type(architecture.substr(kDefinedPrefix.size()));
  return {.model_type = type, .title = type, .is_defined = true, .presets = default_family().presets};
}

std::string architecture_name(const Family& family) {
  return std::string(family.is_defined ? kDefinedPrefix : "") + family.model_type;
}

bool is_kind_of(std::string_view architecture, std::string_view other) {
  return other == architecture || other == kind_of(family_named(architecture));
}

void check_preset_suits(std::string_view preset, std::string_view own, std::string_view architecture) {
  if (is_kind_of(architecture, own)) return;
  if (architecture.starts_with(kDefinedPrefix)) {
    refuse("a definition takes its defaults from a preset of {}, such as {}, not {}", default_family().title,
           default_family().presets.small, preset);
  }
  refuse("architecture is {} in the preset {}, not {}: leave out one of them", own, preset, architecture);
}

bool is_foreign(std::string_view setting, const Settings& settings) {
  if (setting == "quant" && find_mix(settings.quant) != nullptr) return false;
  return std::ranges::any_of(families(), [&](const Family& family) { return takes(family, setting); }) &&
         !takes(family_of(settings), setting);
}

bool has_sizes(const SettingValues& values) {
  const auto is_given_size = [&](const FamilySetting& own) {
    return std::holds_alternative<int64_t>(own.initial) && values.contains(std::string(own.name));
  };
  return values.contains("layers") || values.contains("heads") || values.contains("width") ||
         std::ranges::any_of(family_settings(), is_given_size);
}

void derive_sizes(Settings& settings) {
  const Family family = family_of(settings);
  if (family.carries_state && settings.carry_state && settings.chunk == 0) {
    settings.chunk = default_chunk(settings.context);
  }
  if (!family.derive_settings) return;
  SettingValues values = model_settings(settings);
  family.derive_settings(values);
  for (const FamilySetting& own : family.settings)
    settings.family[std::string(own.name)] = values[std::string(own.name)];
}

void check_architecture(const Settings& settings) {
  const Family family = family_of(settings);
  check_blocks(settings, family);
  refuse_foreign(settings);
  if (family.check_settings) family.check_settings(model_settings(settings), !settings.has_base());
  check_chunks(settings);
}

SettingValues model_settings(const Settings& settings) {
  SettingValues values{{"layers", settings.layers},   {"heads", settings.heads},     {"width", settings.width},
                       {"context", settings.context}, {"dropout", settings.dropout}, {"precision", settings.precision}};
  const Family family = family_of(settings);
  for (const FamilySetting& own : family.settings) values.emplace(own.name, find_setting(own.name)->get(settings));
  return values;
}

std::shared_ptr<const Architecture> make_architecture(const Settings& settings, int64_t vocabulary,
                                                      const std::shared_ptr<const Definition>& definition) {
  if (settings.is_defined() && !definition) {
    fail("the architecture {} needs its definition", quote(settings.architecture));
  }
  const Family family = settings.is_defined() ? defined_family(definition) : family_of(settings);
  return std::make_shared<Architecture>(Architecture::from_scratch(family, vocabulary, model_settings(settings)));
}

std::string describe_low_bits(const Settings& settings) {
  const Family family = family_of(settings);
  return family.describe_formats ? family.describe_formats(model_settings(settings)) : "";
}

std::string describe_architecture(const Settings& settings) {
  const Family family = family_of(settings);
  return fmt::format("{}{}, width {}, context {}",
                     family.describe_model ? family.describe_model(model_settings(settings)) : family.title + ": ",
                     counted(settings.layers, "layer"), settings.width, settings.context);
}

}  // namespace whelp
