#pragma once

#include <string>
#include <string_view>

namespace whelp {

/// Of A to Z alone, whatever the locale.
inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

}  // namespace whelp
