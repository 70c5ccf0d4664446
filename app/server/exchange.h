#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "server/http_error.h"

// A request and its response, as plain data, so that only http.cpp has to compile the HTTP library.

namespace whelp::app {

constexpr size_t kMostBodyBytes = size_t{4} << 20;

struct Request {
  /// HEAD arrives as GET.
  std::string method;
  std::string path;
  /// Empty if it is absent.
  std::function<std::string(const std::string& name)> header;
  /// For a POST, once. Nothing is read before, so a refusal is cheap. It throws HttpError.
  std::function<std::string()> read_body;
  /// The client has gone, or the server is stopping.
  std::function<bool()> has_left;
};

/// Returns false once the client has gone.
using Send = std::function<bool(std::string_view)>;

struct Response {
  int status = 200;
  std::string content_type;
  std::string body;
  Headers headers;
  /// In place of a body, it runs once the headers have been sent. It must not throw.
  std::function<void(const Send&)> stream;
};

Response json_response(std::string json);
Response error_response(const HttpError& error);
/// For the exception that is being handled. An InputError is the client's fault; any other is the server's, and is
/// logged.
Response current_error_response();

}  // namespace whelp::app
