#include "server/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "server/http_error.h"

namespace whelp::app {
namespace {

using Builder = nlohmann::detail::json_sax_dom_parser<Json, nlohmann::detail::contiguous_bytes_input_adapter>;

/// Copying and comparing values is recursive, and each takes many times its text, so the parser stops at a depth and at
/// a number of them. Its own callback would take quadratic time.
class LimitedBuilder : public Builder {
 public:
  using Builder::Builder;

  // NOLINTBEGIN(*-shadowing-base-method): the parser is a template, and calls these
  bool null() { return count() && Builder::null(); }
  bool boolean(bool value) { return count() && Builder::boolean(value); }
  bool number_integer(int64_t value) { return count() && Builder::number_integer(value); }
  bool number_unsigned(uint64_t value) { return count() && Builder::number_unsigned(value); }
  bool number_float(double value, const std::string& text) { return count() && Builder::number_float(value, text); }
  bool string(std::string& value) { return count() && Builder::string(value); }
  bool start_object(size_t size) { return nest(1) && count() && Builder::start_object(size); }
  bool start_array(size_t size) { return nest(1) && count() && Builder::start_array(size); }
  bool end_object() { return nest(-1) && Builder::end_object(); }
  bool end_array() { return nest(-1) && Builder::end_array(); }
  // NOLINTEND(*-shadowing-base-method)

 private:
  bool count() {
    if (++values_ <= kMostValues) return true;
    throw HttpError(400, fmt::format("the body has more than {} values", kMostValues), "invalid_json");
  }

  bool nest(int levels) {
    depth_ += levels;
    if (depth_ <= kMostNesting) return true;
    throw HttpError(400, fmt::format("the body is nested more than {} levels deep", kMostNesting), "invalid_json");
  }

  int values_ = 0;
  int depth_ = 0;
};

/// Without the library's tag in front, or the text that it quotes, which may be the whole body.
std::string_view cause_of(const Json::exception& error) {
  constexpr size_t kMostBytes = 200;
  std::string_view cause = error.what();
  cause.remove_prefix(cause.find(' ') + 1);
  return cause.substr(0, std::min(cause.find("; last read"), kMostBytes));
}

std::string describe(const Json& value) {
  if (value.is_string()) return excerpt(value.get_ref<const std::string&>());
  if (value.is_array()) return value.empty() ? "an empty list" : fmt::format("a list of {}", value.size());
  return value.is_object() ? "an object" : value.dump();
}

[[noreturn]] void refuse_field(const std::string& field) {
  throw HttpError(400, fmt::format("{} is not supported; leave it out", excerpt(field)), "unsupported_parameter",
                  field);
}

}  // namespace

Json parse_body(std::string_view body) {
  // The parser would take a zero byte for the end.
  if (body.find('\0') != std::string_view::npos) {
    throw HttpError(400, "the body is not valid JSON: it holds a zero byte, as UTF-16 does; send UTF-8",
                    "invalid_json");
  }
  Json value;
  try {
    LimitedBuilder builder(value);
    Json::sax_parse(body, &builder);
  } catch (const Json::exception& error) {
    throw HttpError(400, fmt::format("the body is not valid JSON: {}", cause_of(error)), "invalid_json");
  }
  if (!value.is_object()) {
    throw HttpError(400, fmt::format("the body must be a JSON object, not {}", describe(value)), "invalid_json");
  }
  return value;
}

void refuse_value(const std::string& field, std::string_view expected, const Json& value) {
  throw HttpError(400, fmt::format("\"{}\" must be {}, not {}", field, expected, describe(value)), "invalid_value",
                  field);
}

int64_t as_integer(const Json& value, const std::string& field, int64_t least, int64_t most) {
  const double number = value.is_number() ? value.get<double>() : std::nan("");
  if (number != std::floor(number) || number < static_cast<double>(least) || number > static_cast<double>(most)) {
    refuse_value(field, fmt::format("a whole number from {} to {}", least, most), value);
  }
  return static_cast<int64_t>(number);
}

Fields::Fields(const Json& object, std::string path) : object_(&object), path_(std::move(path)) {
  if (!object.is_object()) refuse_value(path_, "an object", object);
}

std::string Fields::path_of(std::string_view name) const {
  return path_.empty() ? std::string(name) : fmt::format("{}.{}", path_, name);
}

const Json* Fields::find(std::string_view name) {
  const auto found = object_->find(name);
  return found == object_->end() || found->is_null() ? nullptr : read_.emplace_back(&*found);
}

const Json& Fields::require(std::string_view name) {
  if (const Json* value = find(name)) return *value;
  throw HttpError(400, fmt::format("\"{}\" is missing", path_of(name)), "missing_required_parameter", path_of(name));
}

std::string Fields::require_text(std::string_view name) {
  const Json& value = require(name);
  if (!value.is_string()) refuse_value(path_of(name), "a string", value);
  return value.get<std::string>();
}

bool Fields::flag(std::string_view name) {
  const Json* value = find(name);
  if (value == nullptr) return false;
  if (!value->is_boolean()) refuse_value(path_of(name), "true or false", *value);
  return value->get<bool>();
}

std::optional<int64_t> Fields::integer(std::string_view name, int64_t least, int64_t most) {
  const Json* value = find(name);
  return value == nullptr ? std::nullopt : std::optional(as_integer(*value, path_of(name), least, most));
}

std::optional<double> Fields::number(std::string_view name, double least, double most) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < least || value->get<double>() > most) {
    refuse_value(path_of(name), fmt::format("a number from {} to {}", least, most), *value);
  }
  return value->get<double>();
}

void Fields::expect_off(std::string_view name, const std::vector<Json>& off) {
  const Json* value = find(name);
  if (value != nullptr && std::ranges::find(off, *value) == off.end()) refuse_field(path_of(name));
}

void Fields::finish() const {
  for (const auto& [name, value] : object_->items()) {
    if (!value.is_null() && std::ranges::find(read_, &value) == read_.end()) refuse_field(path_of(name));
  }
}

}  // namespace whelp::app
