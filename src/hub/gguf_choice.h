#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace whelp {

/// The paths, in order, of the shards or the one file that a tag such as "Q4_K_M" names among a repository's files,
/// whatever its case. The tag may also be a file's whole name. None if nothing fits; refuses several models that do.
std::vector<std::string> choose_gguf(std::span<const std::string> files, std::string_view tag);

/// The models that it could have chosen, for a message.
std::string describe_ggufs(std::span<const std::string> files);

}  // namespace whelp
