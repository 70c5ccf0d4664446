#pragma once

#include <fmt/format.h>

#include <utility>

#include "core/phrase.h"
#include "whelp/error.h"

namespace whelp {

/// Throws an Error: something went wrong that the user's input does not explain.
template <typename... Args>
[[noreturn]] void fail(PhraseFormat<Args...> message, Args&&... args) {
  throw Error(phrase(message, std::forward<Args>(args)...));
}

/// Throws an InputError.
template <typename... Args>
[[noreturn]] void refuse(PhraseFormat<Args...> message, Args&&... args) {
  throw InputError(phrase(message, std::forward<Args>(args)...));
}

}  // namespace whelp
