#include "server/page.h"

#include <algorithm>

namespace whelp::app {
namespace {

struct Embedded {
  std::string_view name;
  std::string_view body;
};

constexpr Embedded kFiles[] = {
#include "page.inc"
};

std::string_view content_type_of(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "text/plain; charset=utf-8";
}

}  // namespace

std::optional<PageFile> page_file(std::string_view path) {
  if (!path.starts_with('/')) return std::nullopt;
  const std::string_view name = path == "/" ? "index.html" : path.substr(1);
  const auto* file = std::ranges::find(kFiles, name, &Embedded::name);
  if (file == std::end(kFiles)) return std::nullopt;
  return PageFile{content_type_of(name), file->body};
}

}  // namespace whelp::app
