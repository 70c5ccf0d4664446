#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// A request and its response, as plain data, so that only http.cpp has to compile the HTTP library.

namespace whelp::app {

constexpr size_t kMostBodyBytes = size_t{4} << 20;

using Headers = std::vector<std::pair<std::string, std::string>>;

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

/// A refusal, with the parts of OpenAI's error object.
struct HttpError : std::runtime_error {
  HttpError(int http_status, const std::string& message, std::string error_code = {}, std::string field = {})
      : std::runtime_error(message), status(http_status), code(std::move(error_code)), param(std::move(field)) {}

  /// Its header goes with the response.
  HttpError with_header(std::string name, std::string value) && {
    headers.emplace_back(std::move(name), std::move(value));
    return std::move(*this);
  }

  int status;
  std::string code;
  std::string param;
  Headers headers;
};

Response json_response(std::string json);
Response error_response(const HttpError& error);
/// For the exception that is being handled. An InputError is the client's fault; any other is the server's, and is
/// logged.
Response current_error_response();

/// A client's text in a message: quoted, escaped and cut short.
std::string excerpt(std::string_view text);

}  // namespace whelp::app
