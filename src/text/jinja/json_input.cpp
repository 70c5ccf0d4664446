#include <limits>
#include <nlohmann/json.hpp>

#include "io/messages.h"
#include "text/jinja/conversion.h"

namespace whelp::jinja {
namespace {

/// Builds values from the parser's events, since a parsed object would have lost the order of its keys.
class Builder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  [[nodiscard]] const Value& result() const { return open_[0][0]; }

  bool null() override { return add(None{}); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(int64_t number) override { return add(number); }
  bool number_unsigned(uint64_t number) override {
    const bool fits = number <= std::numeric_limits<int64_t>::max();
    return add(fits ? Value(static_cast<int64_t>(number)) : Value(static_cast<double>(number)));
  }
  bool number_float(double number, const std::string& /*spelling*/) override { return add(number); }
  bool string(std::string& text) override { return add(Text(text)); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool key(std::string& text) override { return string(text); }

  bool start_array(size_t /*count*/) override {
    if (open_.size() > kMaxNesting) refuse("its JSON is nested more than {} levels deep", kMaxNesting);
    open_.emplace_back();
    return true;
  }
  bool end_array() override { return add(close()); }
  bool start_object(size_t count) override { return start_array(count); }
  bool end_object() override {
    Items items = close();
    Entries entries;
    for (size_t i = 0; i < items.size(); i += 2) entries.emplace_back(std::move(items[i]), std::move(items[i + 1]));
    return add(std::move(entries));
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const nlohmann::json::exception& /*why*/) override {
    return false;
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }
  Items close() {
    Items items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  /// What each unfinished array or object has so far.
  std::vector<Items> open_{1};
};

}  // namespace

std::optional<Value> parse_json(std::string_view json) {
  Builder builder;
  if (!nlohmann::json::sax_parse(json, &builder)) return std::nullopt;
  return builder.result();
}

Entries parse_entries(std::string_view json) {
  const std::optional<Value> value = parse_json(json);
  if (!value || !value->is<Dict>()) refuse("{} is not a JSON object", quote(json));
  return value->as<Dict>()->entries;
}

}  // namespace whelp::jinja
