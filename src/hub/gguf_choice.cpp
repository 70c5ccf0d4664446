#include "hub/gguf_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "core/error.h"
#include "hub/cache.h"
#include "io/ascii.h"
#include "io/gguf_format.h"
#include "io/messages.h"

namespace whelp {
namespace {

constexpr std::string_view kEnding = ".gguf";

/// A tower, or a head that drafts tokens. They lie beside a model, and have its tags.
bool is_companion(std::string_view name) {
  return name.find("mmproj") != std::string_view::npos || name.starts_with("mtp-") || name.starts_with("eagle3-");
}

/// Each model's file or first shard, by its name in lowercase without folders, numbers and ending.
std::multimap<std::string, std::string> models_among(std::span<const std::string> files) {
  std::multimap<std::string, std::string> models;
  for (const std::string& file : files) {
    if (!file.ends_with(kEnding) || !is_plain_path(file)) continue;
    const std::string name = lower_case(std::filesystem::path(file).filename().string());
    const std::optional<GgufShard> shard = GgufShard::parse(name);
    if (is_companion(name) || (shard && shard->number != 1)) continue;
    models.emplace(shard ? shard->stem : name.substr(0, name.size() - kEnding.size()), file);
  }
  return models;
}

/// In a name such as "model-q4_k_m", the tag is the last part.
bool has_tag(std::string_view name, std::string_view tag) {
  if (!name.ends_with(tag)) return false;
  name.remove_suffix(tag.size());
  return name.empty() || name.ends_with('-') || name.ends_with('.') || name.ends_with('_');
}

}  // namespace

std::vector<std::string> choose_gguf(std::span<const std::string> files, std::string_view tag) {
  const std::string wanted = lower_case(tag);
  std::multimap<std::string, std::string> models = models_among(files);
  std::erase_if(models, [&](const auto& model) {
    return !has_tag(model.first, wanted) && std::filesystem::path(model.second).filename() != tag;
  });
  if (models.empty()) return {};

  // Beside "model-q4_k_m", "model-ud-q4_k_m" has a longer tag, and is not another model.
  const auto& [name, file] =
      *std::ranges::min_element(models, {}, [](const auto& model) { return model.first.size(); });
  const std::string_view start = std::string_view(name).substr(0, name.size() - std::min(wanted.size(), name.size()));
  for (const auto& [other_name, other] : models) {
    if (other_name.starts_with(start)) continue;
    refuse("both {} and {} have the tag {}; put a file's whole name after the colon", quote(file), quote(other),
           quote(tag));
  }

  const std::optional<GgufShard> shard = GgufShard::parse(file);
  if (!shard) return {file};
  std::vector<std::string> shards;
  for (int number = 1; number <= shard->count; ++number) shards.push_back(shard->name_of(number));
  return shards;
}

std::string describe_ggufs(std::span<const std::string> files) {
  constexpr size_t kMostNamed = 32;
  std::vector<std::string> names;
  for (const auto& [name, file] : models_among(files)) {
    if (names.size() < kMostNamed) names.push_back(file);
  }
  return names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "));
}

}  // namespace whelp
