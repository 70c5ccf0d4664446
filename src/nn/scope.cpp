#include "nn/scope.h"

#include <fmt/format.h>

#include <utility>

namespace whelp {

Scope Scope::operator/(std::string_view part) const {
  Scope inner = *this;
  if (!inner.name_.empty()) inner.name_ += '.';
  inner.name_ += part;
  return inner;
}

Value Scope::parameter(Parameter parameter) const {
  parameter.name = name_;
  const TensorType type{pass_->precision, parameter.shape};
  return graph().parameter(std::move(parameter), type);
}

void Scope::measure(std::string_view what, Value by_token) const {
  graph().output(fmt::format("{}{}/{}", kMeasurePrefix, what, name_), by_token);
}

}  // namespace whelp
