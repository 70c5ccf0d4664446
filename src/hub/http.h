#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hub/network_error.h"

// HTTP through libcurl, which is loaded when the first client is made.

namespace whelp {

struct HttpResponse {
  int status = 0;
  /// By their names in lower case.
  std::map<std::string, std::string, std::less<>> headers;
  /// The whole URL that it redirects to, if it does.
  std::string redirect;

  /// Empty if there is none.
  [[nodiscard]] std::string_view header(std::string_view name) const;
};

struct HttpRequest {
  std::string url;
  /// Whole lines.
  std::vector<std::string> headers;
  /// Gets the body of a success in pieces. Without it, the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> on_body;
  /// Called at least once a second. It can end the request by throwing.
  std::function<void()> on_tick;
};

/// Keeps connections open between requests, and uses the proxies that the environment names. It follows no redirect.
class HttpClient {
 public:
  /// Where certificates are; either may be empty.
  HttpClient(std::string ca_file, std::string ca_folder, std::chrono::seconds patience);

  HttpResponse send(const HttpRequest& request);

 private:
  std::string ca_file_;
  std::string ca_folder_;
  std::chrono::seconds patience_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

/// As in "https://example.org:443"; empty if it is no URL.
std::string origin_of(const std::string& url);

}  // namespace whelp
