#include "hub/data_sets.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/files.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Takes the text before the next slash, and the slashes after it.
std::string_view take_part(std::string_view& rest) {
  const std::string_view part = rest.substr(0, rest.find('/'));
  rest.remove_prefix(std::min(rest.find_first_not_of('/', part.size()), rest.size()));
  return part;
}

/// It is not hidden, and cannot lead out of a folder.
bool is_visible_file(std::string_view path) {
  const auto is_control = [](unsigned char byte) { return byte < ' '; };
  return !path.empty() && !path.starts_with('/') && !path.starts_with('.') && path.find("/.") == std::string::npos &&
         path.find("//") == std::string::npos && std::ranges::none_of(path, is_control);
}

/// Turns what the client throws into a refusal that names the data.
auto downloading(std::string_view url, const auto& call) {
  try {
    return call();
  } catch (const HubDenial& denial) {
    refuse("{} cannot be read: {}", quote(url), denial);
  } catch (const NetworkError& failure) {
    refuse("downloading {} failed ({}); check the network and HF_ENDPOINT. The same {} resumes a download", quote(url),
           failure, invocation());
  }
}

}  // namespace

HubData::Address HubData::Address::parse(std::string_view url) {
  std::string_view rest = url;
  take_part(rest);
  const std::string_view kind = take_part(rest);
  const std::string_view owner = take_part(rest);
  std::string name = fmt::format("{}/{}", owner, take_part(rest));
  constexpr std::string_view kSlash = "%2F";
  for (size_t at = name.find(kSlash, name.find('@')); at != std::string::npos; at = name.find(kSlash, at)) {
    name.replace(at, kSlash.size(), "/");
  }
  const std::optional<HubName> parsed = HubName::parse(name);
  if (kind != "datasets" || !parsed || !parsed->tag.empty())
    refuse("{} is no name of a data set, which is hf://datasets/org/name", quote(url));
  return {*parsed, std::string(rest.substr(0, rest.find_last_not_of('/') + 1))};
}

HubData::HubData(std::string_view url, HubCallbacks callbacks, HubSettings settings)
    : url_(url),
      address_(Address::parse(url)),
      callbacks_(std::move(callbacks)),
      settings_(std::move(settings)),
      cache_(settings_.cache, address_.name.repository, RepositoryKind::kDataSet) {
  if (settings_.cache.empty()) refuse("there is no place to download {} to; set HF_HOME", quote(url));
  downloading(url_, [&] { find_commit(); });
  read_listing();
}

HubClient& HubData::client() {
  if (settings_.offline) {
    refuse("the cache {} lacks all or part of {}; unset HF_HUB_OFFLINE to download it", quote_path(settings_.cache),
           quote(url_));
  }
  if (!client_) client_.emplace(settings_, callbacks_, address_.name.repository, RepositoryKind::kDataSet);
  return *client_;
}

void HubData::find_commit() {
  const std::string& revision = address_.name.revision;
  commit_ = cache_.commit_of(revision);
  std::error_code ignored;
  const bool has_copy = !commit_.empty() && fs::exists(cache_.listing(commit_), ignored);
  if (has_copy && (settings_.offline || is_commit(revision))) return;

  RemoteListing listing;
  try {
    listing = client().list(revision, has_copy ? 1 : settings_.attempts);
  } catch (const HubDenial& denial) {
    if (!has_copy) throw;
    return notify(callbacks_.on_notice, "using the cached copy of {}, as {}", quote(url_), denial);
  } catch (const NetworkError& failure) {
    if (!has_copy) throw;
    return notify(callbacks_.on_notice, "using the cached copy of {}, as the hub cannot be reached ({})", quote(url_),
                  failure);
  }
  if (has_copy && listing.commit == commit_) return;
  commit_ = listing.commit;
  nlohmann::json siblings = nlohmann::json::array();
  for (const std::string& file : listing.files) siblings.push_back({{"rfilename", file}});
  create_folder(cache_.listing(commit_).parent_path());
  write_json(cache_.listing(commit_), {{"siblings", siblings}});
  cache_.remember(revision, commit_);
}

void HubData::read_listing() {
  const nlohmann::json listing = read_json_object(cache_.listing(commit_));
  const std::string& wanted = address_.path;
  folder_ = wanted;
  for (const nlohmann::json& sibling : member(listing, "siblings")) {
    const nlohmann::json& name = member(sibling, "rfilename");
    const std::string file = name.is_string() ? name.get<std::string>() : "";
    if (!is_visible_file(file)) continue;
    if (file == wanted) {
      folder_ = folder_.parent_path();
      files_ = {fs::path(file).filename()};
      return;
    }
    if (wanted.empty() || file.starts_with(wanted + '/')) files_.push_back(fs::path(file).lexically_relative(wanted));
  }
  if (files_.empty()) refuse("the hub has no files at {}; check the spelling", quote(url_));
  std::ranges::sort(files_);
}

std::string HubData::name_of(const fs::path& file) const {
  return fmt::format("hf://datasets/{}/{}", address_.name.repository, (folder_ / file).string());
}

fs::path HubData::download(const fs::path& file) {
  const std::string name = (folder_ / file).string();
  if (!cache_.has(commit_, name)) {
    downloading(name_of(file), [&] {
      const RemoteFile remote = client().describe(commit_, name, settings_.attempts);
      if (remote.etag.empty()) throw HubDenial("the hub lists it, but does not have it (HTTP 404)");
      notify(callbacks_.on_notice, "downloading {}{}", quote(name_of(file), 240),
             remote.bytes < 0 ? "" : fmt::format(" ({:.1f} MB)", static_cast<double>(remote.bytes) / 1e6));
      client().download(remote, cache_);
      cache_.link(commit_, name, remote.etag);
    });
  }
  return cache_.snapshot(commit_) / name;
}

}  // namespace whelp
