#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "core/system.h"
#include "hub/network_error.h"

namespace whelp {

/// A function of a library that only downloads use. Linked in, the library would slow every start, and be needed where
/// nothing is ever downloaded.
template <typename Function>
Function* from_library(std::string_view name, int version, const char* symbol) {
  std::string cause;
  for (const auto& file : {fmt::format("{}.so.{}", name, version), fmt::format("{}.{}.dylib", name, version)}) {
    try {
      return reinterpret_cast<Function*>(load_symbol(file, symbol));
    } catch (const Error& error) {
      if (cause.empty()) cause = error.what();
    }
  }
  throw NetworkError(fmt::format("downloads need {}, so install it ({})", name, cause), false);
}

}  // namespace whelp
