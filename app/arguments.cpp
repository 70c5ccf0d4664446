#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "commands.h"
#include "whelp/error.h"

namespace whelp::app {
namespace {

template <typename T>
std::optional<T> parse(const std::optional<std::string>& text, std::string_view name, std::string_view expected) {
  if (!text) return std::nullopt;
  T value{};
  const char* last = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), last, value);
  if (error == std::errc{} && end == last && std::isfinite(value)) return value;
  if (error == std::errc::result_out_of_range) throw InputError(fmt::format("--{} {:?} is out of range", name, *text));
  throw InputError(fmt::format("--{} takes {}, not {:?}", name, expected, *text));
}

}  // namespace

std::vector<std::string> Arguments::list(const std::string& name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? std::vector<std::string>{} : found->second;
}

std::optional<std::string> Arguments::text(const std::string& name) const {
  const std::vector<std::string> all = list(name);
  return all.empty() ? std::nullopt : std::optional(all.back());
}

std::optional<int64_t> Arguments::integer(const std::string& name) const {
  return parse<int64_t>(text(name), name, "a whole number");
}

std::optional<int64_t> Arguments::integer(const std::string& name, int64_t least, int64_t most) const {
  const std::optional<int64_t> value = integer(name);
  if (value && (*value < least || *value > most)) {
    throw InputError(fmt::format("--{} must be from {} to {}, not {}", name, least, most, *value));
  }
  return value;
}

std::optional<double> Arguments::number(const std::string& name) const {
  return parse<double>(text(name), name, "a finite number");
}

std::optional<std::string> Arguments::path(const std::string& name) const {
  std::optional<std::string> value = text(name);
  if (value && (value->empty() || value->starts_with("--"))) {
    throw InputError(
        fmt::format("--{} takes a path, but {:?} {}", name, *value, value->empty() ? "is empty" : "looks like a flag"));
  }
  return value;
}

bool Arguments::on(const std::string& name) const {
  const std::string value = text(name).value_or("false");
  if (value != "true" && value != "false") {
    throw InputError(fmt::format("--{0} is a switch: write --{0} or --{0}=false, not {1:?}", name, value));
  }
  return value == "true";
}

}  // namespace whelp::app
