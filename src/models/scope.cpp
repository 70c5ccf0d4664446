#include "models/scope.h"

namespace whelp {

Scope Scope::operator/(std::string_view part) const {
  Scope inner = *this;
  if (!inner.name_.empty()) inner.name_ += '.';
  inner.name_ += part;
  return inner;
}

Value Scope::parameter(const Shape& shape, Parameter::Init init, HiddenLayout hidden) const {
  return graph().parameter({name_, shape, init, hidden}, {pass_->precision, shape});
}

}  // namespace whelp
