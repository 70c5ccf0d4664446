#include "whelp/model.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <mutex>

#include "arrays.h"
#include "bindings.h"
#include "conversions.h"
#include "definition.h"
#include "generate_options.h"
#include "spelling.h"
#include "watcher.h"
#include "whelp/devices.h"
#include "whelp/export.h"

namespace whelp::python {
namespace {

namespace fs = std::filesystem;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Notices wait here for Python to take them. So a model holds no Python object and its thread never needs the GIL,
/// which makes it safe to destroy the model, and join that thread, with the GIL held.
class Notices {
 public:
  [[nodiscard]] NoticeCallback callback() const {
    return [queue = queue_](const Phrase& notice) {
      const std::scoped_lock lock(queue->mutex);
      queue->lines.push_back(notice);
    };
  }

  nb::list take() {
    std::unique_lock lock(queue_->mutex);
    const std::vector<Phrase> lines = std::exchange(queue_->lines, {});
    lock.unlock();
    nb::list taken;
    for (const Phrase& line : lines) taken.append(spelled(line));
    return taken;
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::vector<Phrase> lines;
  };
  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

Model load(const fs::path& path, const nb::dict& given, const Notices& notices, const nb::callable& poll) {
  const DeviceChoice device = device_choice(given);
  ModelOptions options;
  read_option(given, "quant", options.quant);
  read_option(given, "batch_size", options.batch_size);
  read_option(given, "context", options.context);
  read_option(given, "state", options.state);
  options.definition = to_definition(given.get("definition", nb::none()));

  Watcher watcher(poll);
  options.should_stop = watcher.should_stop();
  std::optional<Model> model;
  watcher.run([&] { model.emplace(path, device, options, notices.callback()); });
  return std::move(model).value();
}

nb::dict describe(const Model& model) {
  const ModelInfo& info = model.info();
  return record(Field{"architecture", info.architecture}, Field{"parameters", info.parameters},
                Field{"vocabulary", info.vocabulary}, Field{"context", info.context}, Field{"path", info.path},
                Field{"device", info.device}, Field{"precision", info.precision});
}

GenerationStream stream(Model& model, const nb::dict& given) {
  const GenerateOptions options = generate_options(given);
  const nb::gil_scoped_release release;
  return model.stream(options);
}

std::vector<int32_t> tokenize(const Model& model, const nb::dict& given) {
  std::string text;
  read_option(given, "text", text);
  TokenOptions options;
  read_option(given, "split_special_tokens", options.split_special_tokens);
  read_option(given, "bare", options.bare);
  const nb::gil_scoped_release release;
  return model.tokenize(text, options);
}

std::vector<int32_t> encode(const Model& model, const nb::dict& prompt) {
  const GenerateOptions options = generate_options(prompt);
  const nb::gil_scoped_release release;
  return model.encode(options);
}

NumpyArray logits(Model& model, const std::vector<int32_t>& ids, const nb::callable& poll) {
  Watcher watcher(poll);
  Array result{{std::ssize(ids), model.info().vocabulary}};
  watcher.run([&] { result.values = model.logits(ids, watcher.should_stop()); });
  return to_numpy(std::move(result));
}

nb::list logprobs(Model& model, const std::vector<std::vector<int32_t>>& sequences, const nb::callable& poll) {
  Watcher watcher(poll);
  std::vector<std::vector<float>> results;
  watcher.run([&] { results = model.logprobs(sequences, watcher.should_stop()); });
  nb::list arrays;
  for (std::vector<float>& values : results) arrays.append(to_numpy({{std::ssize(values)}, std::move(values)}));
  return arrays;
}

NumpyArray weight(const Model& model, const std::string& name) {
  return to_numpy([&] {
    const nb::gil_scoped_release release;
    return model.weight(name);
  }());
}

nb::dict activations(Model& model, const std::vector<int32_t>& ids, const nb::dict& given, const nb::callable& poll) {
  std::vector<std::string> names;
  read_option(given, "names", names);
  Watcher watcher(poll);
  std::map<std::string, Array> results;
  watcher.run([&] { results = model.activations(ids, names, watcher.should_stop()); });
  nb::dict arrays;
  for (const std::string& name : names) {
    if (auto result = results.extract(name)) arrays[name.c_str()] = to_numpy(std::move(result.mapped()));
  }
  return arrays;
}

nb::dict divergence_record(const Divergence& divergence) {
  return record(Field{"kl_divergence", divergence.kl}, Field{"kl_stderr", divergence.kl_stderr},
                Field{"top_agreement", divergence.top_agreement}, Field{"loss", divergence.loss},
                Field{"reference_loss", divergence.reference_loss}, Field{"tokens", divergence.tokens});
}

nb::dict evaluate(Model& model, const nb::dict& given, const nb::callable& poll) {
  EvalOptions options;
  read_option(given, "data", options.data);
  read_option(given, "context", options.context);
  read_option(given, "batch_size", options.batch_size);
  read_option(given, "state", options.state);
  read_option(given, "chunk", options.chunk);
  read_option(given, "format", options.format);
  read_option(given, "encoding", options.text.encoding);
  read_option(given, "raw", options.text.raw);
  read_option(given, "columns", options.columns);
  read_option(given, "system", options.system);
  read_option(given, "chat_template", options.chat_template);
  read_option(given, "against", options.against);
  read_option(given, "split_special_tokens", options.split_special_tokens);

  Watcher watcher(poll);
  options.should_stop = watcher.should_stop();
  Evaluation result;
  watcher.run([&] { result = model.eval(options); });
  nb::dict report = record(Field{"loss", result.loss}, Field{"perplexity", result.perplexity()},
                           Field{"tokens", result.tokens}, Field{"bits_per_byte", result.bits_per_byte});
  if (result.divergence) report["divergence"] = divergence_record(*result.divergence);
  return report;
}

nb::dict write_model(const fs::path& model, const nb::dict& given, const Notices& notices, const nb::callable& poll) {
  ExportOptions options;
  read_option(given, "format", options.format);
  read_option(given, "out", options.out);
  read_option(given, "quant", options.quant);
  read_option(given, "force", options.force);
  read_option(given, "calibrate", options.calibrate);
  options.device = device_choice(given);
  options.definition = to_definition(given.get("definition", nb::none()));

  Watcher watcher(poll);
  options.should_stop = watcher.should_stop();
  Exported exported;
  watcher.run([&] { exported = export_model(model, options, notices.callback()); });
  nb::dict report =
      record(Field{"path", exported.path}, Field{"bytes", exported.bytes}, Field{"held_out", exported.held_out});
  if (exported.bits_per_weight) report["bits_per_weight"] = *exported.bits_per_weight;
  if (exported.base) report["base"] = *exported.base;
  if (exported.modelfile) report["modelfile"] = *exported.modelfile;
  if (exported.divergence) report["divergence"] = divergence_record(*exported.divergence);
  return report;
}

nb::list devices() {
  const DeviceList found = [] {
    const nb::gil_scoped_release release;
    return list_devices();
  }();
  nb::list records;
  for (const DeviceDescription& device : found.devices) {
    records.append(record(Field{"id", device.id}, Field{"name", to_str(device.name)},
                          Field{"memory_bytes", device.memory_bytes}, Field{"precisions", device.precisions},
                          Field{"features", device.features}));
  }
  return records;
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Notices>(module, "Notices").def(nb::init<>()).def("take", &Notices::take);
  nb::class_<GenerationStream>(module, "Stream").def("next", &GenerationStream::next, WithoutGil());
  nb::class_<Model>(module, "Model")
      .def("info", describe)
      .def("tokenize", tokenize)
      .def("detokenize", &Model::detokenize, WithoutGil())
      .def("encode", encode)
      .def("stream", stream)
      .def("logits", logits)
      .def("logprobs", logprobs)
      .def("weight_names", &Model::weight_names)
      .def("weight", weight)
      .def("activation_names", &Model::activation_names)
      .def("activations", activations)
      .def("eval", evaluate);
  module.def("load", load).def("export", write_model).def("devices", devices);
}

}  // namespace whelp::python
