// whelp_optimizer_probe JOB DATA RESULT DEVICE PRECISION
//
// Runs the public Optimizer for tests/python/test_optimizers.py. JOB is JSON: the "tensors" (name, shape, hidden), the
// "rates" of the steps, and the "runs", each a rule with its options. DATA is raw f32: the tensors' first weights, and
// then their gradients for each step. RESULT gets the weights after each step of each run, likewise.

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <span>

#include "whelp/optimizer.h"

namespace whelp {
namespace {

using nlohmann::json;

UpdateRule rule_of(const json& run) {
  const auto set = [&]<typename T>(const char* name, T& option) { option = run.value(name, option); };
  const auto with_moments = [&](auto rule) {
    set("beta1", rule.beta1);
    set("beta2", rule.beta2);
    set("epsilon", rule.epsilon);
    return rule;
  };
  const auto with_momentum = [&](auto rule) {
    set("momentum", rule.momentum);
    set("nesterov", rule.nesterov);
    return rule;
  };
  const std::string name = run.at("rule");
  if (name == "adamw") return with_moments(AdamWRule{.raw_epsilon = run.value("raw_epsilon", false)});
  if (name == "sgd") return with_momentum(SgdRule{.dampening = run.value("dampening", 0.0)});
  if (name == "adagrad") return AdagradRule{run.value("epsilon", AdagradRule{}.epsilon)};
  if (name == "lamb") return with_moments(LambRule{});
  if (name == "muon") return with_momentum(MuonRule{.adamw_rate_factor = run.value("adamw_rate_factor", 1.0)});
  throw InputError("there is no rule " + name);
}

std::vector<LearnedTensor> make_tensors(const DeviceHandle& device, const json& described) {
  std::vector<std::vector<int64_t>> shapes;
  for (const json& tensor : described) shapes.push_back(tensor.at("shape"));
  const std::vector<Tensor> weights = Tensor::many_zeros(device, ElementType::f32, shapes);
  const std::vector<Tensor> gradients = Tensor::many_zeros(device, ElementType::f32, shapes);
  std::vector<LearnedTensor> tensors;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const std::string hidden = described[i].at("hidden");
    tensors.push_back({described[i].at("name"), weights[i], gradients[i]});
    if (hidden == "inputs_by_outputs") tensors[i].hidden = HiddenMatrix::inputs_by_outputs;
    if (hidden == "outputs_by_inputs") tensors[i].hidden = HiddenMatrix::outputs_by_inputs;
  }
  return tensors;
}

void load(std::istream& data, const Tensor& tensor) {
  std::vector<float> values(tensor.elements());
  data.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(std::span(values).size_bytes()));
  tensor.write(values);
}

void save(std::ostream& result, const Tensor& tensor) {
  const std::vector<std::byte> bytes = tensor.read_bytes();
  result.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
}

void run_all(std::span<char*> arguments) {
  if (arguments.size() != 6) throw InputError("usage: whelp_optimizer_probe JOB DATA RESULT DEVICE PRECISION");
  const json job = json::parse(std::ifstream(arguments[1]));
  std::ifstream data(arguments[2], std::ios::binary);
  std::ofstream result(arguments[3], std::ios::binary);
  data.exceptions(std::ios::failbit);
  result.exceptions(std::ios::failbit | std::ios::badbit);

  const DeviceHandle device({.device = arguments[4], .precision = arguments[5]});
  std::vector<LearnedTensor> tensors = make_tensors(device, job.at("tensors"));
  for (const json& run : job.at("runs")) {
    data.seekg(0);
    for (LearnedTensor& tensor : tensors) {
      load(data, tensor.weight);
      tensor.weight_decay = run.value("weight_decay", 0.0);
    }
    OptimizerOptions options{rule_of(run), run.value("max_norm", 0.0)};
    if (run.contains("loss_scale")) options.loss_scale = LossScaling{run.at("loss_scale")};
    Optimizer optimizer(tensors, options);
    for (const double rate : job.at("rates")) {
      for (const LearnedTensor& tensor : tensors) load(data, tensor.gradient);
      optimizer.step(rate);
      for (const LearnedTensor& tensor : tensors) save(result, tensor.weight);
    }
  }
}

}  // namespace
}  // namespace whelp

int main(int argc, char** argv) {
  try {
    whelp::run_all({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
