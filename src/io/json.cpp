#include "io/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/files.h"
#include "io/messages.h"
#include "io/signatures.h"

namespace whelp {
namespace {

using Builder = nlohmann::detail::json_sax_dom_parser<nlohmann::json, nlohmann::detail::contiguous_bytes_input_adapter>;

/// Stops the parser at kMaxJsonDepth, since copying, comparing and printing a value all recurse. The parser's callback
/// could too, but with one it takes quadratic time over a list of objects.
class LimitedBuilder : public Builder {
 public:
  using Builder::Builder;

  // NOLINTBEGIN(*-shadowing-base-method): the parser is a template, and calls these
  bool start_object(size_t size) { return ++depth_ <= kMaxJsonDepth && Builder::start_object(size); }
  bool start_array(size_t size) { return ++depth_ <= kMaxJsonDepth && Builder::start_array(size); }
  bool end_object() { return --depth_ >= 0 && Builder::end_object(); }
  bool end_array() { return --depth_ >= 0 && Builder::end_array(); }
  // NOLINTEND(*-shadowing-base-method)

 private:
  int depth_ = 0;
};

}  // namespace

nlohmann::json parse_json_object(std::string_view text, std::string_view source) {
  if (std::ssize(text) > kMaxJsonBytes) refuse("{} is too large: JSON may have {} bytes", source, kMaxJsonBytes);
  if (const auto format = recognize_format(text)) refuse("{} is {}; {}", source, format->name, format->remedy);
  try {
    nlohmann::json value;
    if (LimitedBuilder builder(value); !nlohmann::json::sax_parse(text, &builder)) {
      refuse("{} is nested more than {} levels deep", source, kMaxJsonDepth);
    }
    if (!value.is_object()) refuse("{} should hold a JSON object, but holds {}", source, excerpt(value));
    return value;
  } catch (const nlohmann::json::parse_error& error) {
    const size_t offset = std::max<size_t>(error.byte, 1) - 1;
    if (offset >= text.size()) refuse("{} is not valid JSON: it ends too soon, at byte {}", source, text.size());
    refuse("{} is not valid JSON: line {}, byte {}, at {}", source,
           1 + std::ranges::count(text.substr(0, offset), '\n'), offset, quote(text.substr(offset), 20));
  } catch (const nlohmann::json::out_of_range&) {
    refuse("{} holds a number that is too large", source);
  }
}

nlohmann::json read_json_object(const std::filesystem::path& path) {
  return parse_json_object(read_file(path, kMaxJsonBytes), quote_path(path));
}

void write_json(const std::filesystem::path& path, const nlohmann::json& value) {
  write_file(path, value.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

const nlohmann::json& member(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string excerpt(const nlohmann::json& value) {
  constexpr size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace whelp
