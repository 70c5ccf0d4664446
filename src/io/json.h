#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace whelp {

constexpr int64_t kMaxJsonBytes = int64_t{64} << 20;
constexpr int kMaxJsonDepth = 64;

/// Parses a JSON object within the limits above. `source` names it in a refusal, and comes quoted.
nlohmann::json parse_json_object(std::string_view text, std::string_view source);
nlohmann::json read_json_object(const std::filesystem::path& path);

/// Atomically, with sorted keys and indentation.
void write_json(const std::filesystem::path& path, const nlohmann::json& value);

/// Null if `object` lacks the key or is no object, so that look-ups can be chained.
const nlohmann::json& member(const nlohmann::json& object, std::string_view key);

/// The start of a value, in ASCII, for a message.
std::string excerpt(const nlohmann::json& value);

}  // namespace whelp
