#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reading a request's JSON, with errors that name the field, and writing a response's.

namespace whelp::app {

/// What clients send. Its objects are trees, so that no body takes quadratic time.
using Json = nlohmann::json;
/// What they get, with its keys in order.
using Reply = nlohmann::ordered_json;

constexpr int kMostNesting = 32;
/// Room for 128 prompts of 4,096 ids.
constexpr int kMostValues = 600'000;

/// It must be an object.
Json parse_body(std::string_view body);

/// Bytes that are not UTF-8 become U+FFFD.
template <typename Value>
std::string serialize(const Value& value) {
  return value.dump(-1, ' ', false, Value::error_handler_t::replace);
}

/// Throws a 400 that says what the field must be.
[[noreturn]] void refuse_value(const std::string& field, std::string_view expected, const Json& value);

/// 16.0 is a whole number too.
int64_t as_integer(const Json& value, const std::string& field, int64_t least, int64_t most);

/// The fields of an object, of which none may go unread. One that is null is absent.
class Fields {
 public:
  /// `path` names the object in messages, as in "messages[0]". The body has none.
  explicit Fields(const Json& object, std::string path = {});

  [[nodiscard]] std::string path_of(std::string_view name) const;

  /// Null if it is absent.
  const Json* find(std::string_view name);
  const Json& require(std::string_view name);
  std::string require_text(std::string_view name);
  bool flag(std::string_view name);
  std::optional<int64_t> integer(std::string_view name, int64_t least, int64_t most);
  std::optional<double> number(std::string_view name, double least, double most);

  /// For a field that has no bearing on the result.
  void skip(std::string_view name) { find(name); }
  /// For a feature that whelp lacks: only the values that turn it off are allowed.
  void expect_off(std::string_view name, const std::vector<Json>& off);
  /// Refuses whatever has not been read.
  void finish() const;

 private:
  const Json* object_;
  std::string path_;
  std::vector<const Json*> read_;
};

}  // namespace whelp::app
