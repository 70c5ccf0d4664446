#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

// The filters, tests, methods and functions that templates call. Each refuses a name that it does not know.

namespace whelp::jinja {

struct Call {
  std::string_view name;
  Budget& budget;
  Items positional;
  std::vector<std::pair<std::string_view, Value>> keywords;

  /// Refuses more arguments than these, and other keywords.
  void takes(std::initializer_list<std::string_view> parameters) const;
  /// The argument at this place or by this keyword.
  [[nodiscard]] Value get(size_t place, std::string_view keyword, Value otherwise) const;
  [[nodiscard]] Value required(size_t place, std::string_view keyword = {}) const;
};

Value apply_filter(const Value& subject, const Call& call);
bool apply_test(const Value& subject, const Call& call);

/// Whether Python has such a method, as far as it could be mistaken for a key or is asked for.
bool has_method(const Value& object, std::string_view name);
Value call_method(const Value& object, const Call& call);

bool is_function(std::string_view name);
/// For `namespace` it gives a dict of the attributes. For `date`, see time_of.
Value call_function(const Call& call, std::string_view date);

Value join(std::span<const Value> items, const Text& separator, Budget& budget);
/// Tuples of a key and its value.
Items pairs_of(const Value& dict, Budget& budget);

}  // namespace whelp::jinja
