#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "whelp/phrase.h"

namespace whelp::app {

using Headers = std::vector<std::pair<std::string, std::string>>;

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

/// A client's text in a message: quoted, escaped and cut short.
std::string excerpt(std::string_view text);

/// A message of the library's, with the settings that a request can give spelled as its keys. The others belong to the
/// server, and are spelled as flags.
std::string spelled_for_client(const Phrase& message);

}  // namespace whelp::app
