#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/exchange.h"

namespace whelp::app {

/// Who may call the server. Its checks throw HttpError.
class Access {
 public:
  /// An empty key asks for none. It refuses a key, host or origin that no request could match.
  Access(std::string api_key, const std::vector<std::string>& hosts, const std::vector<std::string>& origins);

  /// Keeps the pages of other sites out. For one that is allowed, it gives the headers that let it read the response.
  [[nodiscard]] Headers check_site(const Request& request) const;
  void check_key(const Request& request) const;

  [[nodiscard]] bool needs_key() const { return !api_key_.empty(); }

 private:
  std::string api_key_;
  std::vector<std::string> hosts_;
  std::vector<std::string> origins_;
};

/// Of IPv4 or IPv6, as opposed to a name.
bool is_address(std::string_view host);
bool is_loopback(std::string_view host);

}  // namespace whelp::app
