#pragma once

#include <optional>
#include <string_view>

namespace whelp::app {

struct PageFile {
  std::string_view content_type;
  std::string_view body;
};

/// The embedded file at a request's path, such as "/".
std::optional<PageFile> page_file(std::string_view path);

}  // namespace whelp::app
