#pragma once

#include <ctime>
#include <string>
#include <string_view>

// The day that a chat template prints.

namespace whelp {

/// In local time, as in "2026-03-09".
std::string today();

/// The start of such a day, or the present moment if `date` is empty.
std::tm time_of(std::string_view date);

}  // namespace whelp
