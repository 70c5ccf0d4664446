#pragma once

#include <filesystem>
#include <string_view>

// A run's folder gets uploaded, so it must not tell where its owner keeps things. Yet it must find them again, even
// once it has moved. So the whole path is noted apart, in the owner's cache, under a `key` of the caller's.

namespace whelp {

/// The way from `folder` to `path`; only its last name, if the way leads through the root or the home folder.
std::filesystem::path shareable_path(const std::filesystem::path& path, const std::filesystem::path& folder,
                                     std::string_view key);

/// Where that way leads from `folder` or, if nothing is there, the path that was noted.
std::filesystem::path find_shared_path(const std::filesystem::path& way, const std::filesystem::path& folder,
                                       std::string_view key);

}  // namespace whelp
