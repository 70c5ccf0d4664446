#include "models/weights.h"

#include "core/error.h"
#include "core/random.h"

namespace whelp {

void write_weight(Runtime& runtime, const Parameter& parameter, const HostTensor& tensor) {
  if (tensor.type.shape != parameter.shape) {
    fail("'{}' is {}, but was given {}", parameter.name, TensorType{tensor.type.dtype, parameter.shape}, tensor.type);
  }
  bool found = false;
  for (const Role role : {Role::weight, Role::working_copy}) {
    const VariableName name{role, parameter.name};
    if (!runtime.variables().contains(name)) continue;
    runtime.write(name, tensor);
    found = true;
  }
  if (!found) fail("no plan that uses '{}' has been reserved", parameter.name);
}

HostTensor read_weight(const Runtime& runtime, const Parameter& parameter) {
  return runtime.read({Role::weight, parameter.name}, parameter.shape);
}

void initialize_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed) {
  const Random random = Random(seed).fork("weights");
  for (const Parameter& parameter : parameters) {
    HostTensor tensor = HostTensor::zeros({DType::f32, parameter.shape});
    random.fork(parameter.name).fill_normal(tensor.as<float>(), parameter.init.mean, parameter.init.deviation);
    write_weight(runtime, parameter, tensor);
  }
}

int64_t count_elements(std::span<const Parameter> parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += TensorType{.shape = parameter.shape}.elements();
  return count;
}

}  // namespace whelp
