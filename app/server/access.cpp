#include "server/access.h"

#include <fmt/format.h>

#include <algorithm>

#include "whelp/error.h"

namespace whelp::app {
namespace {

constexpr auto kNowhere = std::string_view::npos;
constexpr std::string_view kBearer = "bearer ";

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

bool is_made_of(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == kNowhere;
}

bool is_name(std::string_view host) { return is_made_of(host, "abcdefghijklmnopqrstuvwxyz0123456789.-_"); }

/// The host of "host:port" or "[address]:port".
std::string_view without_port(std::string_view host) {
  const size_t colon = host.rfind(':');
  if (colon != kNowhere && is_made_of(host.substr(colon + 1), "0123456789")) host = host.substr(0, colon);
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

bool is_origin(std::string_view origin) {
  const size_t scheme = origin.find("://");
  if (scheme == kNowhere) return false;
  const std::string_view host = without_port(origin.substr(scheme + 3));
  return is_name(origin.substr(0, scheme)) && (is_name(host) || is_address(host));
}

bool is_bearer(const std::string& authorization) {
  return lower_case(authorization.substr(0, kBearer.size())) == kBearer;
}

/// Its time depends on the length of the guess alone.
bool is_secret(std::string_view guess, std::string_view secret) {
  volatile size_t difference = guess.size() ^ secret.size();
  for (size_t i = 0; i < guess.size(); ++i) {
    difference = difference | static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace

Access::Access(std::vector<std::string> api_keys, const std::vector<std::string>& hosts,
               const std::vector<std::string>& origins)
    : api_keys_(std::move(api_keys)), hosts_{"localhost"} {
  for (const std::string& key : api_keys_) {
    // An empty one is most likely a shell variable that was never set.
    if (key.empty()) throw InputError("the API key is empty; give one, or leave out --api-key and WHELP_API_KEY");
    if (!std::ranges::all_of(key, [](char letter) { return letter > ' ' && letter <= '~'; })) {
      throw InputError("the API key may hold only printable ASCII, with no spaces");
    }
  }
  for (const std::string& host : hosts) {
    hosts_.push_back(lower_case(host));
    if (!is_name(hosts_.back())) {
      throw InputError(fmt::format("{:?} is not a host's name, such as models.example, with no scheme or port", host));
    }
  }
  for (const std::string& origin : origins) {
    origins_.push_back(lower_case(origin));
    if (!is_origin(origins_.back())) {
      throw InputError(
          fmt::format("--allow-origin takes an origin, such as http://localhost:3000, with no path, not {:?}", origin));
    }
  }
}

Headers Access::check_site(const Request& request) const {
  // Another site can point its own name at this machine, and so pass for the same origin. It cannot with an address.
  const std::string host = lower_case(request.header("Host"));
  if (const std::string_view name = without_port(host);
      !is_address(name) && std::ranges::find(hosts_, name) == hosts_.end()) {
    throw HttpError(403, fmt::format("the Host {} is not allowed; the server needs --allow-host for it", excerpt(name)),
                    "host_not_allowed");
  }

  const std::string origin = lower_case(request.header("Origin"));
  if (origin.empty() || origin == "http://" + host || origin == "https://" + host) return {};
  if (std::ranges::find(origins_, origin) == origins_.end()) {
    throw HttpError(
        403, fmt::format("the Origin {} is not allowed; the server needs --allow-origin for it", excerpt(origin)),
        "origin_not_allowed");
  }
  return {
      {"Access-Control-Allow-Origin", origin}, {"Access-Control-Expose-Headers", "Retry-After"}, {"Vary", "Origin"}};
}

void Access::check_key(const Request& request) const {
  if (!needs_key()) return;
  const bool has_key = is_bearer(request.header("Authorization"));
  const std::string given = key_of(request);
  if (has_key && std::ranges::any_of(api_keys_, [&](const std::string& key) { return is_secret(given, key); })) return;
  throw HttpError(401, has_key ? "the API key is wrong" : "send the API key in the header `Authorization: Bearer KEY`",
                  "invalid_api_key")
      .with_header("WWW-Authenticate", "Bearer");
}

std::string key_of(const Request& request) {
  const std::string authorization = request.header("Authorization");
  return authorization.substr(is_bearer(authorization) ? kBearer.size() : 0);
}

std::string cache_salt_of(std::string_view key, std::string_view salt) {
  return fmt::format("{}:{}{}", key.size(), key, salt);
}

bool is_address(std::string_view host) {
  return is_made_of(host, "0123456789.") ||
         (std::ranges::count(host, ':') >= 2 && is_made_of(host, "0123456789abcdefABCDEF:."));
}

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || (host.starts_with("127.") && is_address(host));
}

}  // namespace whelp::app
