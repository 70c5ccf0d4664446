#include "hub/hub.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/mentions.h"
#include "hub/client.h"
#include "hub/gguf_choice.h"
#include "io/files.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndex = "model.safetensors.index.json";
/// A repository of any use has one of these.
constexpr std::array kProbedFiles = {"config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json"};
constexpr std::array kPickles = {"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"};
constexpr std::array kProcessorFiles = {"chat_template.json", "processor_config.json", "preprocessor_config.json",
                                        "video_preprocessor_config.json"};

/// Brings a file into the snapshot if it can, and tells whether it is there.
using Obtain = std::function<bool(std::string_view file)>;

std::set<std::string> shards_in(const fs::path& index_path) {
  const nlohmann::json index = read_json_object(index_path);
  std::set<std::string> shards;
  for (const nlohmann::json& shard : member(index, "weight_map")) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (!is_plain_name(name) || !name.ends_with(".safetensors")) {
      refuse("{} names the shard {}, which is not a safetensors file beside it", quote_path(index_path),
             excerpt(shard));
    }
    shards.insert(name);
  }
  if (shards.empty()) refuse("{} names no shards", quote_path(index_path));
  return shards;
}

bool is_multimodal(const fs::path& snapshot) {
  return read_file(snapshot / "config.json", kMaxJsonBytes).find("\"text_config\"") != std::string::npos;
}

/// Obtains what is wanted, with the large files last. Gives the name of a file that is needed and missing, if any.
std::string gather(ModelFiles wanted, const fs::path& snapshot, const Obtain& obtain) {
  const bool has_config = obtain("config.json");
  for (const char* file : {"generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
                           "added_tokens.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}) {
    obtain(file);
  }
  if (has_config && is_multimodal(snapshot)) {
    for (const char* file : kProcessorFiles) obtain(file);
  }
  const bool has_tokenizer = obtain("tokenizer.json") || (obtain("vocab.json") && obtain("merges.txt"));
  if (wanted == ModelFiles::tokenizer) return has_tokenizer ? "" : "tokenizer.json";

  if (has_config && obtain("model.safetensors")) return {};
  if (has_config && obtain(kIndex)) {
    for (const std::string& shard : shards_in(snapshot / kIndex)) {
      if (!obtain(shard)) return shard;
    }
    return {};
  }
  if (obtain("adapter_config.json")) return obtain("adapter_model.safetensors") ? "" : "adapter_model.safetensors";
  return has_config ? "model.safetensors" : "config.json";
}

/// Tells whether the hub has the file.
bool download(HubClient& client, const HubCache& cache, const std::string& commit, std::string_view file,
              int attempts) {
  if (cache.has(commit, file)) return true;
  if (cache.lacks(commit, file)) return false;
  const RemoteFile remote = client.describe(commit, file, attempts);
  if (remote.etag.empty()) {
    // A mirror's bare 404 may only mean that it does not carry the file.
    if (!remote.commit.empty()) cache.note_lack(commit, file);
    return false;
  }
  client.download(remote, cache);
  cache.link(commit, file, remote.etag);
  return true;
}

/// Brings the cache up to date, and gives the snapshot. If it `is_brief`, it does not wait for a hub that is away.
fs::path fetch(const HubName& name, ModelFiles wanted, const HubCache& cache, bool is_brief,
               const HubCallbacks& callbacks, const HubSettings& settings) {
  HubClient client(settings, callbacks, name.repository);
  RemoteFile probed;
  for (size_t i = 0; i < kProbedFiles.size() && probed.commit.empty(); ++i) {
    probed = client.describe(name.revision, kProbedFiles[i], is_brief ? 1 : settings.attempts);
  }
  if (probed.commit.empty()) throw HubDenial("the hub has no such model or revision (HTTP 404); check the spelling");

  // From here on the commit is named, since a branch may move between two files.
  const std::string& commit = probed.commit;
  const std::string missing = gather(wanted, cache.snapshot(commit), [&](std::string_view file) {
    return download(client, cache, commit, file, settings.attempts);
  });
  if (missing.empty()) {
    // Only now, so that an update that breaks off leaves the old copy in use.
    cache.remember(name.revision, commit);
    return cache.snapshot(commit);
  }
  for (const char* pickle : kPickles) {
    if (missing.ends_with("model.safetensors") && !client.describe(commit, pickle, settings.attempts).etag.empty()) {
      refuse(
          "{} on the hub has its weights only as a pickle ({}), which whelp never loads, since it can run code; load "
          "it with transformers if you trust it, and save it as safetensors",
          quote(name.repository), pickle);
    }
  }
  refuse("{} on the hub has no {}, which whelp needs{}", quote(name.repository), quote(missing),
         missing == "config.json" ? "; of GGUF files, choose one as in 'org/name:Q4_K_M'" : "");
}

/// Likewise for a name with a tag, and gives the first file.
fs::path fetch_gguf(const HubName& name, const HubCache& cache, bool is_brief, const HubCallbacks& callbacks,
                    const HubSettings& settings) {
  HubClient client(settings, callbacks, name.repository);
  const auto [commit, all] = client.list(name.revision, is_brief ? 1 : settings.attempts);
  const std::vector<std::string> files = choose_gguf(all, name.tag);
  if (files.empty()) {
    refuse("{} on the hub has no GGUF file for {}; it has {}", quote(name.repository), quote(name.tag),
           describe_ggufs(all));
  }
  for (const std::string& file : files) {
    if (download(client, cache, commit, file, settings.attempts)) continue;
    refuse("{} on the hub has no {}, which whelp needs", quote(name.repository), quote(file));
  }
  cache.remember(name.revision, commit);
  return cache.snapshot(commit) / files.front();
}

/// What the cache has of a model.
struct Copy {
  fs::path path;
  /// Empty if it is whole.
  std::string missing;
};

Copy find_copy(const HubName& name, ModelFiles wanted, const HubCache& cache, const std::string& commit) {
  if (commit.empty()) return {.missing = "it"};
  const fs::path snapshot = cache.snapshot(commit);
  const auto is_cached = [&](std::string_view file) { return cache.has(commit, file); };
  if (name.tag.empty()) return {snapshot, gather(wanted, snapshot, is_cached)};

  std::vector<std::string> present;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot, ignored)) {
    present.push_back(entry.path().lexically_relative(snapshot).string());
  }
  const std::vector<std::string> files = choose_gguf(present, name.tag);
  if (files.empty()) return {.missing = "it"};
  const auto missing = std::ranges::find_if_not(files, is_cached);
  return {snapshot / files.front(), missing == files.end() ? "" : *missing};
}

bool names_a_file(std::string_view model) {
  constexpr std::array kEndings = {".safetensors", ".gguf", ".json", ".bin", ".pt", ".toml"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return model.ends_with(ending); });
}

}  // namespace

fs::path locate_model(std::string_view model, ModelFiles wanted, const HubCallbacks& callbacks,
                      const HubSettings& settings) {
  std::error_code error;
  if (fs::exists(model, error)) return model;
  if (error) refuse("cannot read {}: {}", quote_path(model), error.message());
  const std::string no_path = fmt::format("there is no file or folder {}", quote_path(model));
  const std::optional<HubName> name = HubName::parse(model);
  if (!name || (name->tag.empty() && names_a_file(model)))
    refuse("{}; give a model's folder or GGUF file, or its name on the hub as in 'org/name'", no_path);
  if (settings.cache.empty()) refuse("{}, and no place for downloads; set HF_HOME", no_path);

  const HubCache cache(settings.cache, name->repository);
  const std::string known = cache.commit_of(name->revision);
  const auto [copy, missing] = find_copy(*name, wanted, cache, known);
  const bool has_copy = missing.empty();
  if (settings.offline) {
    if (has_copy) return copy;
    refuse("{}, and the cache of hub models {} lacks {}; check the spelling, or unset HF_HUB_OFFLINE to download it",
           no_path, quote_path(settings.cache), missing);
  }

  // A name within a folder that exists is more likely a mistyped path.
  const fs::path parent = fs::path(name->repository).parent_path();
  const bool seems_local = known.empty() && fs::is_directory(parent, error);
  try {
    const bool is_brief = has_copy || seems_local;
    return name->tag.empty() ? fetch(*name, wanted, cache, is_brief, callbacks, settings)
                             : fetch_gguf(*name, cache, is_brief, callbacks, settings);
  } catch (const HubDenial& denial) {
    if (!has_copy) refuse("{}, and {}", no_path, denial);
    notify(callbacks.on_notice, "using the cached copy of {}, as {}", quote(model), denial);
  } catch (const NetworkError& failure) {
    if (!has_copy) {
      refuse(
          "{}, and downloading it from the hub failed ({}); check the spelling, then the network and HF_ENDPOINT. "
          "The same {} resumes a download",
          no_path, failure, invocation());
    }
    notify(callbacks.on_notice, "using the cached copy of {}, as the hub cannot be reached ({})", quote(model),
           failure);
  }
  return copy;
}

std::string pinned_name(const HubName& name, const fs::path& located) {
  fs::path snapshot = located;
  while (snapshot.has_relative_path() && !is_commit(snapshot.filename().string())) snapshot = snapshot.parent_path();
  return name.at(snapshot.filename().string());
}

}  // namespace whelp
