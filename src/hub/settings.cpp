#include <algorithm>
#include <initializer_list>

#include "core/system.h"
#include "hub/settings.h"
#include "io/ascii.h"
#include "io/files.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (std::string value = environment_value(name); !value.empty()) return value;
  }
  return {};
}

/// The path in the first of these variables, or else `name` in the folder `otherwise`, if there is one.
fs::path path_in(std::initializer_list<const char*> names, const fs::path& otherwise, std::string_view name) {
  const std::string path = variable(names);
  if (path.empty()) return otherwise.empty() ? otherwise : otherwise / name;
  return path == "~" || path.starts_with("~/") ? variable({"HOME"}) + path.substr(1) : path;
}

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = lower_case(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string stored_token(const fs::path& path) {
  try {
    return read_file_start(path, 4096);
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

HubSettings HubSettings::from_environment() {
  // huggingface_hub uses ~/.cache on every system.
  const fs::path caches = path_in({"XDG_CACHE_HOME"}, variable({"HOME"}), ".cache");
  const fs::path home = path_in({"HF_HOME"}, caches, "huggingface");

  HubSettings settings;
  settings.cache = path_in({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home, "hub");
  if (std::string endpoint = variable({"HF_ENDPOINT"}); !endpoint.empty()) settings.endpoint = std::move(endpoint);
  settings.offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  settings.ca_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  settings.ca_folder = variable({"SSL_CERT_DIR"});
  if (!is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) {
    std::string& token = settings.token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
    if (token.empty()) token = stored_token(path_in({"HF_TOKEN_PATH"}, home, "token"));
    token.erase(token.find_last_not_of(" \t\r\n") + 1);
    token.erase(0, token.find_first_not_of(" \t\r\n"));
  }
  // Such as for a mirror that is silent while it fetches a file itself.
  const long long seconds = std::strtoll(variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr, 10);
  if (seconds > 0) settings.patience = std::chrono::seconds(std::min(seconds, 86'400LL));
  return settings;
}

}  // namespace whelp
