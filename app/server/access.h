#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/exchange.h"

namespace whelp::app {

/// Who may call the server. Its checks throw HttpError.
class Access {
 public:
  /// With no keys it asks for none. It refuses a key, host or origin that no request could match.
  Access(std::vector<std::string> api_keys, const std::vector<std::string>& hosts,
         const std::vector<std::string>& origins);

  /// Keeps the pages of other sites out. For one that is allowed, it gives the headers that let it read the response.
  [[nodiscard]] Headers check_site(const Request& request) const;
  void check_key(const Request& request) const;

  [[nodiscard]] bool needs_key() const { return !api_keys_.empty(); }

 private:
  std::vector<std::string> api_keys_;
  std::vector<std::string> hosts_;
  std::vector<std::string> origins_;
};

/// The key that a request came with, whether or not the server asks for one. Empty if there is none.
std::string key_of(const Request& request);
/// For GenerateOptions::cache_salt: it is the same only for the same key and the same salt.
std::string cache_salt_of(std::string_view key, std::string_view salt = {});

/// Of IPv4 or IPv6, as opposed to a name.
bool is_address(std::string_view host);
bool is_loopback(std::string_view host);

}  // namespace whelp::app
