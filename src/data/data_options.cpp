#include "data/data_options.h"

#include <ranges>

#include "core/error.h"
#include "core/mentions.h"
#include "io/ascii.h"
#include "io/files.h"
#include "io/messages.h"
#include "text/unicode/decoding.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

constexpr int64_t kMaxTemplateBytes = 1 << 20;

std::map<std::string, std::string> parse_columns(std::string_view list) {
  std::map<std::string, std::string> columns;
  for (const auto part : std::views::split(list, ',')) {
    const std::string_view pair = trimmed({part.begin(), part.end()});
    if (pair.empty()) continue;
    const size_t equals = std::min(pair.find('='), pair.size());
    const std::string key = lower_case(trimmed(pair.substr(0, equals)));
    const std::string_view column = trimmed(pair.substr(std::min(equals + 1, pair.size())));
    if (key.empty() || equals == pair.size()) {
      refuse("{} takes pairs of a key and your column, as in 'prompt=question,completion=answer', not {}",
             option("columns"), quote(pair));
    }
    if (!columns.emplace(key, column).second) refuse("{} names {} twice", option("columns"), quote(key));
  }
  return columns;
}

std::string read_template(const std::filesystem::path& path) {
  std::string jinja = read_file(path, kMaxTemplateBytes);
  TextDecoder({}).decode(jinja, quote_path(path));
  if (jinja.find("{{") == std::string::npos || jinja.find("messages") == std::string::npos) {
    refuse("{} is not a chat template: it prints no messages. Give {} a file of Jinja", quote_path(path),
           option("chat_template"));
  }
  if (path.extension() == ".json") {
    refuse("{} is JSON: save the text of its chat_template as a file, and give that to {}", quote_path(path),
           option("chat_template"));
  }
  return jinja;
}

}  // namespace

RowOptions row_options(std::string_view columns, std::string_view system, std::string_view chat_template) {
  if (find_invalid_utf8(system)) refuse("{} must be UTF-8 text, not {}", option("system"), quote(system));
  RowOptions options{.columns = parse_columns(columns),
                     .system = std::string(system),
                     .bare = lower_case(chat_template) == kNoChatTemplate};
  if (!chat_template.empty() && !options.bare) options.chat_template = read_template(chat_template);
  return options;
}

}  // namespace whelp
