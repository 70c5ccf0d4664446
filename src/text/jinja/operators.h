#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace whelp::jinja {

/// One of + - * / // % ** and ~.
Value calculate(std::string_view name, Value left, const Value& right, Budget& budget);
/// One of == != < <= > >=, "in" and "not in".
bool compare(std::string_view name, const Value& left, const Value& right, Budget& budget);

/// `object.name`, where a method hides an item. The name must outlive the result.
Value attribute(const Value& object, std::string_view name, Budget& budget);
/// `object[key]`.
Value item(const Value& object, const Value& key, Budget& budget);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace whelp::jinja
