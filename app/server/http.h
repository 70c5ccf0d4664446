#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "server/exchange.h"

namespace whelp::app {

/// Speaks HTTP/1.1, with one thread and one request for each connection.
class HttpServer {
 public:
  /// Called on many threads at once.
  using Handler = std::function<Response(const Request&)>;

  /// It listens from here on. Port 0 is any free one.
  HttpServer(const std::string& host, int port);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  [[nodiscard]] const std::string& url() const { return url_; }

  /// Answers until the process is interrupted. Connections past the limit wait to be accepted.
  void run(const Handler& handler, size_t most_connections);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
  std::string url_;
};

}  // namespace whelp::app
