// whelp_probe MODEL BATCHES RESULT DEVICE [logits]
//
// Shows the tests against PyTorch what the command line does not. From a model's folder and a safetensors file of
// "ids", i32 [steps, sequences, length + 1], it writes the first batch's "logits" and "gradient.NAME", and each
// "weight.NAME" after a step of AdamW on every batch, all in f32 and laid out as in the folder. It prints the first
// step's loss. Of an adapter it writes only what is trained. With `logits` it writes those alone.

#include <fmt/format.h>

#include <iostream>
#include <map>
#include <span>

#include "device/registry.h"
#include "quant/block_matmuls.h"
#include "train/step/step.h"
#include "weights/model_store.h"
#include "weights/weights.h"

namespace whelp {
namespace {

constexpr float kLearningRate = 1e-3F;

PassShape shape_of(const HostTensor& ids) { return {ids.type.shape[1], ids.type.shape[2] - 1}; }

Batch batch_at(const HostTensor& ids, int64_t step) {
  const int64_t sequences = ids.type.shape[1];
  const int64_t length = ids.type.shape[2] - 1;
  Batch batch = Batch::blank(sequences, length);
  for (int64_t i = 0; i < sequences * length; ++i) {
    const int64_t at = (step * sequences + i / length) * (length + 1) + i % length;
    batch.tokens[i] = ids.as<int32_t>()[at];
    batch.targets[i] = ids.as<int32_t>()[at + 1];
  }
  return batch;
}

HostTensor logits_of(Device& device, const ModelStore& store, const HostTensor& ids) {
  Graph graph;
  graph.output(port::kLogits, add_logits(graph, store.architecture(), shape_of(ids)));
  use_blocks(graph, BlockUse::scoring);
  use_low_bit_matmuls(graph, CodeSource::weights);
  const Plan plan(device, std::move(graph));
  Runtime runtime(device);
  runtime.reserve({&plan, 1});
  store.load_weights(runtime);
  Executable executable = runtime.load(plan);
  const Batch batch = batch_at(ids, 0);
  write_text(executable, batch.tokens, batch.positions, batch.lengths);
  executable.run();
  return executable.read(port::kLogits).wait();
}

std::map<std::string, HostTensor> train(Device& device, const ModelStore& store, const HostTensor& ids) {
  const Architecture& model = store.architecture();
  std::vector<Parameter> parameters = parameters_of(model);
  std::erase_if(parameters, [](const Parameter& parameter) { return !parameter.trainable; });
  const StepConfig config{.micro_batch = shape_of(ids), .rule = AdamWRule{.beta2 = 0.99}};
  const std::vector<Plan> plans = plan_step(device, model, config);
  Runtime runtime(device);
  runtime.reserve(plans);
  store.load_weights(runtime);
  TrainingStep step(runtime, plans, config);

  std::map<std::string, HostTensor> results;
  fmt::print("{}\n", step.run(batch_at(ids, 0), kLearningRate, Random(0)).wait().loss);
  for (const Parameter& parameter : parameters) {
    results["gradient." + parameter.name] =
        to_stored_layout(parameter, runtime.read({Role::gradient, parameter.name}, parameter.shape));
  }
  for (int64_t index = 1; index < ids.type.shape[0]; ++index)
    step.run(batch_at(ids, index), kLearningRate, Random(0)).wait();
  for (const Parameter& parameter : parameters) {
    results["weight." + parameter.name] = to_stored_layout(parameter, read_weight(runtime, parameter));
  }
  return results;
}

void run(std::span<char*> arguments) {
  const bool trains = arguments.size() == 5;
  if (!trains && (arguments.size() != 6 || std::string_view(arguments[5]) != "logits")) {
    throw InputError("usage: whelp_probe MODEL BATCHES RESULT DEVICE [logits]");
  }
  const ModelStore store(arguments[1]);
  const HostTensor ids = SafetensorsFile(arguments[2]).read("ids");
  const std::unique_ptr<Device> device = open_device(arguments[4]);
  std::map<std::string, HostTensor> results{{"logits", logits_of(*device, store, ids)}};
  if (trains) results.merge(train(*device, store, ids));
  std::vector<TensorToWrite> tensors;
  tensors.reserve(results.size());
  for (const auto& [name, tensor] : results) tensors.push_back({name, tensor.type, [&tensor] { return tensor; }});
  write_safetensors(arguments[3], tensors);
}

}  // namespace
}  // namespace whelp

int main(int argc, char** argv) {
  try {
    whelp::run({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
