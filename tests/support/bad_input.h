#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/random.h"
#include "whelp/error.h"

namespace whelp {

inline ::testing::AssertionResult mentions(std::string_view message, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (message.find(part) == std::string_view::npos) {
      return ::testing::AssertionFailure() << "'" << part << "' is missing from: " << message;
    }
  }
  return ::testing::AssertionSuccess();
}

/// Whether `call` throws a `Thrown` whose message has all these parts.
template <typename Thrown = InputError, typename Call>
::testing::AssertionResult refuses(const Call& call, std::initializer_list<std::string_view> parts) {
  try {
    call();
  } catch (const Thrown& error) {
    return mentions(error.what(), parts);
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// Damages a file in a few places, with a taste for the bytes that matter to parsers.
inline std::string mutated(std::string bytes, Random& random) {
  constexpr std::string_view kTelling = "0123456789-.e\"\\[]{},: \r\n\x80\xc3\xed\xff";
  for (int64_t edits = 1 + random.below(3); edits > 0 && !bytes.empty(); --edits) {
    const int64_t at = random.below(std::ssize(bytes));
    switch (random.below(8)) {
      case 0: bytes.resize(at); break;
      case 1: bytes.erase(at, 1 + random.below(8)); break;
      case 2: bytes.insert(at, bytes.substr(random.below(std::ssize(bytes)), random.below(24))); break;
      case 3: bytes[at] = static_cast<char>(random.bits()); break;
      default: bytes[at] = kTelling[random.below(std::ssize(kTelling))];
    }
  }
  return bytes;
}

}  // namespace whelp
