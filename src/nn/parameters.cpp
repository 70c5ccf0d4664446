#include "nn/parameters.h"

#include "core/arithmetic.h"

namespace whelp {

Value learned_vector(const Scope& scope, int64_t width, Parameter::Init init) {
  const TensorType type{full_precision(scope.pass().precision), {width}};
  return scope.graph().parameter({scope.name(), type.shape, init}, type);
}

Value padded_table(const Scope& scope, const Parameter& table) {
  const int64_t entries = table.shape[0];
  return scope.graph().parameter(
      table, {scope.pass().precision, {round_up(entries, entries > 1024 ? 128 : 16), table.shape[1]}});
}

}  // namespace whelp
