#include "backends/trial.h"

#include <utility>

#include "backends/guarded_device.h"
#include "device/runtime.h"
#include "graph/passes/autodiff.h"
#include "quant/fp8_matmuls.h"
#include "support/random_blocks.h"
#include "whelp/error.h"

namespace whelp::testing {

Trial::Trial(const Case& test, const Options& options) : options_(options) {
  graph_.enable_dropout("key");
  data_["key"] = {123456789, -987654321, 40};
  if (const Value y = test.build(*this)) add_gradients(y);

  use_fp8_matmuls(graph_, true);
  for (const StateTensor& scaling : graph_.states) {
    // A stale scale, the last step's amax, and a history whose largest entry is about to leave it.
    std::vector<double>& values = data_[scaling.name.name] = {64, 5};
    for (int age = 0; age < 16; ++age) values.push_back(age < 15 ? 1 + age : 1000);
  }
}

void Trial::add_gradients(Value y) {
  graph_.output("y", y);
  data_["seed"] = random_normal(y.type().elements(), {0, 1});
  const Value seed = graph_.input("seed", y.type());

  std::vector<Value> sums;
  for (size_t i = 0; options_.accumulate && i < sources_.size(); ++i) {
    TensorType type = sources_[i].type();
    if (graph_.values[sources_[i].id()].origin == Origin::variable) type.dtype = full_precision(type.dtype);
    sums.push_back(variable(type, random_normal(type.elements(), {0, 0.1})));
  }
  const std::vector<Value> gradients = differentiate(y, seed, sources_, sums);
  for (size_t i = 0; i < sums.size(); ++i) graph_.store(sums[i], gradients[i]);
  for (size_t i = 0; i < gradients.size(); ++i) graph_.output("d" + source_names_[i], gradients[i]);
}

std::vector<double> Trial::random_normal(int64_t count, Spread spread) {
  HostTensor tensor = HostTensor::zeros({DType::f32, {count}});
  random_.fork(random_.bits())
      .fill_normal(tensor.as<float>(), static_cast<float>(spread.mean), static_cast<float>(spread.deviation));
  return tensor.to(options_.rounding).values();
}

std::vector<double> Trial::random_integers(int64_t count, int64_t low, int64_t high) {
  std::vector<double> values(count);
  for (double& value : values) value = static_cast<double>(low + random_.below(high - low + 1));
  return values;
}

Value Trial::input(const TensorType& type, std::vector<double> values) {
  const std::string name = next_name();
  data_[name] = std::move(values);
  return graph_.input(name, type);
}

Value Trial::variable(const TensorType& type, std::vector<double> values) {
  const std::string name = next_name();
  data_[name] = std::move(values);
  return graph_.variable({Role::weight, name}, type);
}

Value Trial::blocks(const TensorType& type, double magnitude) {
  blocks_[next_name()] = random_blocks(type, magnitude, random_.fork(random_.bits()));
  return variable(type, {});
}

Value Trial::source(const TensorType& type, Spread spread, bool is_variable) {
  source_names_.push_back(next_name());
  std::vector<double> values = random_normal(type.elements(), spread);
  return sources_.emplace_back(is_variable ? variable(type, std::move(values)) : input(type, std::move(values)));
}

Value Trial::activation(const Shape& shape, Spread spread) { return source({dtype(), shape}, spread, false); }
Value Trial::weight(const Shape& shape, Spread spread) { return source({dtype(), shape}, spread, true); }
Value Trial::f32_weight(const Shape& shape, Spread spread) {
  return source({full_precision(dtype()), shape}, spread, true);
}

Value Trial::hidden_weight(const Shape& shape, Spread spread) {
  const Value matrix = weight(shape, spread);
  graph_.parameters.push_back(
      {.name = source_names_.back(), .shape = shape, .hidden = HiddenLayout::inputs_by_outputs, .value = matrix.id()});
  return matrix;
}

Value Trial::computed(const Shape& shape, Spread spread) {
  const Value x = activation(shape, spread);
  return x + input(x.type(), std::vector<double>(x.type().elements()));
}

void Trial::observe(Value value) { graph_.output("observed" + std::to_string(graph_.outputs.size()), value); }

Results Trial::run(Device& device, bool fuse, const PlanOptions& planning) {
  GuardedDevice guarded(device);
  if (!fuse) guarded.taken.clear();
  const Plan plan(guarded, graph_, planning);
  Runtime runtime(guarded);
  Executable executable = runtime.load(plan);
  const auto host_tensor = [&](const std::string& name, ValueId id) {
    return blocks_.contains(name) ? blocks_.at(name) : HostTensor::from(graph_.values[id].type, data_.at(name));
  };
  for (const auto& [name, id] : graph_.inputs) executable.write<std::byte>(name, host_tensor(name, id).bytes);

  // Twice, since a program must not depend on what its last run left in the workspace.
  for (int run = 0; run < 2; ++run) {
    for (const auto& [variable, id] : graph_.variables) runtime.write(variable, host_tensor(variable.name, id));
    executable.run();
  }

  Results results;
  for (const auto& [name, id] : graph_.outputs) results[name] = executable.read(name).wait().values();
  for (const auto& [variable, id] : graph_.variables) {
    results[variable.name] = runtime.read(variable, graph_.values[id].type.shape).values();
  }
  if (!guarded.guards_are_intact()) throw Error("a kernel wrote past the end of a tensor");
  return results;
}

}  // namespace whelp::testing
