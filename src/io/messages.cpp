#include "io/messages.h"

namespace whelp {

std::string quote(std::string_view text, size_t max_bytes) {
  const std::string escaped = fmt::format("{:?}", text.substr(0, max_bytes));
  return fmt::format("'{}{}'", escaped.substr(1, escaped.size() - 2), text.size() > max_bytes ? "..." : "");
}

std::string quote_path(const std::filesystem::path& path) {
  constexpr size_t kLongestPath = 4096;
  return quote(path.string(), kLongestPath);
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace whelp
