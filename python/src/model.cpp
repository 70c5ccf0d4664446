#include "whelp/model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "bindings.h"
#include "conversions.h"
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
    return [queue = queue_](std::string_view notice) {
      const std::scoped_lock lock(queue->mutex);
      queue->lines.emplace_back(notice);
    };
  }

  nb::list take() {
    std::unique_lock lock(queue_->mutex);
    const std::vector<std::string> lines = std::exchange(queue_->lines, {});
    lock.unlock();
    nb::list taken;
    for (const std::string& line : lines) taken.append(to_str(line));
    return taken;
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::vector<std::string> lines;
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

/// It stays unset if the option is not there.
template <typename T>
void read_optional(const nb::dict& options, const char* name, std::optional<T>& value) {
  if (options.contains(name)) read_option(options, name, value.emplace());
}

GenerateOptions generate_options(const nb::dict& given) {
  GenerateOptions options;
  read_option(given, "prompt", options.prompt);
  read_option(given, "ids", options.prompt_ids);
  std::vector<std::string> messages;
  read_option(given, "messages", messages);
  for (const std::string& message : messages) {
    try {
      options.messages.push_back(parse_message(message));
    } catch (const InputError& error) {
      throw InputError("message " + std::to_string(options.messages.size()) + ": " + error.what());
    }
  }
  read_option(given, "template_variables", options.template_variables_json);
  read_option(given, "max_tokens", options.max_tokens);
  read_optional(given, "temperature", options.temperature);
  read_optional(given, "top_k", options.top_k);
  read_optional(given, "top_p", options.top_p);
  read_optional(given, "min_p", options.min_p);
  read_optional(given, "repetition_penalty", options.repetition_penalty);
  read_optional(given, "seed", options.seed);
  read_option(given, "stop", options.stop);
  read_option(given, "ignore_end", options.ignore_end);
  read_option(given, "split_special_tokens", options.split_special_tokens);
  read_option(given, "restart", options.restart);
  read_option(given, "cache_salt", options.cache_salt);
  return options;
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

nb::ndarray<nb::numpy, float> logits(Model& model, const nb::dict& prompt, const nb::callable& poll) {
  const GenerateOptions options = generate_options(prompt);
  Watcher watcher(poll);
  auto values = std::make_unique<std::vector<float>>();
  watcher.run([&] { *values = model.logits(model.encode(options), watcher.should_stop()); });

  const auto columns = static_cast<size_t>(model.info().vocabulary);
  const nb::capsule owner(values.get(), [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  std::vector<float>& owned = *values.release();
  return {owned.data(), {owned.size() / columns, columns}, owner};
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
  read_option(given, "split_special_tokens", options.split_special_tokens);

  Watcher watcher(poll);
  options.should_stop = watcher.should_stop();
  Evaluation result;
  watcher.run([&] { result = model.eval(options); });
  return record(Field{"loss", result.loss}, Field{"tokens", result.tokens},
                Field{"bits_per_byte", result.bits_per_byte});
}

fs::path write_model(const fs::path& model, const nb::dict& given, const Notices& notices, const nb::callable& poll) {
  ExportOptions options;
  read_option(given, "format", options.format);
  read_option(given, "out", options.out);
  read_option(given, "quant", options.quant);
  read_option(given, "force", options.force);

  Watcher watcher(poll);
  options.should_stop = watcher.should_stop();
  Exported exported;
  watcher.run([&] { exported = export_model(model, options, notices.callback()); });
  return exported.path;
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
      .def("stream", stream)
      .def("logits", logits)
      .def("eval", evaluate);
  module.def("load", load).def("export", write_model).def("devices", devices);
}

}  // namespace whelp::python
