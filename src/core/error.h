#pragma once

#include <fmt/format.h>

#include <utility>

#include "whelp/error.h"

namespace whelp {

/// Throws an Error: something went wrong that the user's input does not explain.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws an InputError.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace whelp
