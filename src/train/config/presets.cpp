#include "train/config/presets.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

struct Recipe {
  std::string_view name;
  std::string_view toml;
};
constexpr Recipe kRecipes[] = {
#include "recipes.inc"
};

}  // namespace

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names;
  for (const Recipe& recipe : kRecipes) names.push_back(recipe.name);
  return names;
}

bool is_preset(std::string_view name) { return std::ranges::count(kRecipes, name, &Recipe::name) > 0; }

std::string_view preset_toml(std::string_view name) {
  const auto* recipe = std::ranges::find(kRecipes, name, &Recipe::name);
  if (recipe == std::end(kRecipes)) refuse("{} is not a preset: use {}", quote(name), fmt::join(preset_names(), ", "));
  return recipe->toml;
}

}  // namespace whelp
