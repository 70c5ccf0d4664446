#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace whelp {

/// Unpacks every member of a gzip file. Refuses one that is damaged or holds more than `max_bytes`. `source` names it
/// in a refusal, and comes quoted.
std::string gunzip(std::string_view packed, int64_t max_bytes, std::string_view source);

}  // namespace whelp
