#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "whelp/error.h"

namespace whelp {

/// No whole answer came.
class NetworkError : public Error {
 public:
  NetworkError(const std::string& cause, bool may_pass, std::optional<std::chrono::seconds> wait = {})
      : Error(cause), may_pass_(may_pass), wait_(wait) {}

  /// Whether it is worth another try.
  [[nodiscard]] bool may_pass() const { return may_pass_; }
  /// How long the server wants to be left alone, if it says.
  [[nodiscard]] std::optional<std::chrono::seconds> wait() const { return wait_; }

 private:
  bool may_pass_;
  std::optional<std::chrono::seconds> wait_;
};

}  // namespace whelp
