#include "whelp/model.h"

#include <algorithm>
#include <utility>

#include "api/array.h"
#include "api/evaluation.h"
#include "api/inference.h"
#include "core/error.h"
#include "core/mentions.h"
#include "infer/tracer.h"
#include "io/messages.h"
#include "nn/neuron_layers.h"
#include "text/streams.h"
#include "weights/model_store.h"
#include "weights/weights.h"

namespace whelp {
namespace {

ChosenDevice open_device_for(const Architecture& model, const DeviceChoice& choice, const ModelOptions& options,
                             const NoticeCallback& on_notice) {
  check_model_options(options, model);
  if (options.quant == "int8" && !model.blocks().empty()) {
    notify(on_notice, "the model keeps its blocks, so {} rounds only its other matrices", option("quant", "int8"));
  }
  ChosenDevice chosen = open_device(choice, on_notice);
  if (chosen.precision.fp8) notify(on_notice, "fp8 is for training steps: the model runs in bf16");
  return chosen;
}

void check_ids(const std::vector<int32_t>& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary) refuse("there is no token {}: ids run from 0 to {}", id, vocabulary - 1);
  }
}

void check_sequence(const std::vector<int32_t>& ids, const ModelInfo& model) {
  if (ids.empty() || std::ssize(ids) > model.context) {
    refuse("a sequence must have from 1 token to the context of {}, not {}", model.context, ids.size());
  }
  check_ids(ids, model.vocabulary);
}

ModelInfo describe(const ModelStore& store, const ChosenDevice& chosen, const Inference& inference) {
  const Architecture& model = store.architecture();
  const Tokenizer& tokenizer = store.tokenizer();
  const std::vector<int> attending = layers_with_attention(model);
  const int until_last_attending = attending.empty() ? 0 : attending.back() + 1;
  return {.architecture = model.family().model_type,
          .family = model.family().title,
          .parameters = count_elements(store.parameters()),
          .vocabulary = tokenizer.size(),
          .context = inference.context(),
          .layers = std::max(until_last_attending, memory_of(model).has_pooled_state() ? model.sizes().layers : 0),
          .attention_layers = attending,
          .has_neurons = has_neuron_layers(evaluation_graph(model, {})),
          .can_chat = tokenizer.chat_template() || !tokenizer.roles().ends.empty(),
          .path = store.path(),
          .device = chosen.device->info().id,
          .precision = std::string(format_as(chosen.precision.dtype)),
          .sampling = inference.prompts().sampling()};
}

}  // namespace

class Model::Impl {
 public:
  Impl(const std::filesystem::path& path, const DeviceChoice& choice, const ModelOptions& options,
       NoticeCallback notices)
      : on_notice(std::move(notices)),
        store(path, hub_notices(on_notice, options.should_stop), options.definition, find_mix(options.quant)),
        chosen(open_device_for(store.architecture(), choice, options, on_notice)),
        inference(
            chosen, store.architecture(), store.tokenizer(), options,
            [this](Runtime& runtime) { store.load_weights(runtime); }, on_notice),
        info(describe(store, chosen, inference)) {}

  NoticeCallback on_notice;
  ModelStore store;
  ChosenDevice chosen;
  Inference inference;
  ModelInfo info;
};

struct GenerationStream::State {
  std::shared_ptr<const void> model;
  Session session;
};

GenerationStream::GenerationStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
GenerationStream::GenerationStream(GenerationStream&&) noexcept = default;
GenerationStream& GenerationStream::operator=(GenerationStream&&) noexcept = default;
GenerationStream::~GenerationStream() = default;

std::optional<std::string> GenerationStream::next() { return state_->session.next(); }
const Generation& GenerationStream::so_far() const { return state_->session.so_far(); }

Model::Model(const std::filesystem::path& path, const DeviceChoice& device, const ModelOptions& options,
             NoticeCallback on_notice)
    : impl_(std::make_shared<Impl>(path, device, options, std::move(on_notice))) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const ModelInfo& Model::info() const { return impl_->info; }

std::vector<int32_t> Model::tokenize(std::string_view text, const TokenOptions& options) const {
  const EncodeOptions encoding{.special_tokens = !options.split_special_tokens, .framed = !options.bare};
  return impl_->store.tokenizer().encode(text, encoding).span().ids();
}

std::string Model::detokenize(const std::vector<int32_t>& ids) const {
  check_ids(ids, info().vocabulary);
  Detokenizer characters(impl_->store.tokenizer(), true);
  std::string text;
  for (const int32_t id : ids) text += characters.push(id);
  return text + characters.finish();
}

std::vector<int32_t> Model::encode(const GenerateOptions& options) const {
  return impl_->inference.prompt_for(options).tokens;
}

GenerationStream Model::stream(const GenerateOptions& options) {
  return GenerationStream(std::make_unique<GenerationStream::State>(impl_, impl_->inference.start(options)));
}

Generation Model::generate(const GenerateOptions& options, const TextCallback& on_text) {
  GenerationStream pieces = stream(options);
  while (const std::optional text = pieces.next()) {
    if (on_text && !on_text(*text)) break;
  }
  return pieces.so_far();
}

std::vector<float> Model::logits(const std::vector<int32_t>& ids, const StopCallback& should_stop) {
  check_sequence(ids, info());
  return impl_->inference.logits(ids, should_stop);
}

std::vector<std::vector<float>> Model::logprobs(const std::vector<std::vector<int32_t>>& sequences,
                                                const StopCallback& should_stop) {
  for (size_t i = 0; i < sequences.size(); ++i) {
    try {
      check_sequence(sequences[i], info());
    } catch (const InputError& error) {
      if (sequences.size() == 1) throw;
      refuse("sequence {}: {}", i, error);
    }
  }
  std::vector<std::vector<float>> results;
  impl_->inference.inspect(
      [&](Inspector& inspector, const StopCallback& stopped) { results = inspector.logprobs(sequences, stopped); },
      should_stop);
  return results;
}

std::vector<std::string> Model::weight_names() const {
  std::vector<std::string> names;
  for (const Parameter& parameter : impl_->store.parameters()) names.push_back(parameter.name);
  return names;
}

Array Model::weight(std::string_view name) const {
  const std::vector<Parameter>& parameters = impl_->store.parameters();
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end())
    refuse("the model has no weight {}; weight_names lists those that it has", quote(name));
  const StoredWeight stored = impl_->store.stored_weight(*found);
  const bool is_coded = stored.scales || is_blocks(stored.type.dtype);
  return is_coded ? to_array(to_stored_layout(*found, floats_of(*found, stored))) : to_array(stored);
}

std::vector<std::string> Model::activation_names() const {
  std::vector<std::string> names;
  for (const NamedActivation& activation : impl_->store.architecture().layers().activations()) {
    names.push_back(activation.name);
  }
  return names;
}

std::map<std::string, Array> Model::activations(const std::vector<int32_t>& ids, const std::vector<std::string>& names,
                                                const StopCallback& should_stop) {
  check_sequence(ids, info());
  const std::vector<std::string> known = activation_names();
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) > 0) continue;
    refuse("the model has no activation {}; activation_names lists those that it has", quote(name));
  }
  if (names.empty()) return {};
  Inspector::Outputs outputs;
  impl_->inference.inspect(
      [&](Inspector& inspector, const StopCallback&) { outputs = inspector.activations(ids, names); }, should_stop);
  std::map<std::string, Array> arrays;
  for (auto& [name, tensor] : outputs) arrays[name] = to_array(std::exchange(tensor, {}));
  return arrays;
}

Trace Model::trace(const std::vector<int32_t>& ids, int layer, const StopCallback& should_stop) {
  const int64_t most = std::min(info().context, Trace::kMostTokens);
  if (ids.empty() || std::ssize(ids) > most) refuse("a trace takes from 1 to {} tokens, not {}", most, ids.size());
  if (layer < 0 || layer >= info().layers) refuse("the layer must be from 0 to {}, not {}", info().layers - 1, layer);
  check_ids(ids, info().vocabulary);
  Trace trace;
  impl_->inference.inspect(
      [&](Inspector& inspector, const StopCallback&) { trace = trace_layer(inspector, ids, layer); }, should_stop);
  for (const int32_t id : ids) trace.tokens.emplace_back(impl_->store.tokenizer().bytes(id));
  return trace;
}

Evaluation Model::eval(const EvalOptions& options) {
  return evaluate(impl_->inference, impl_->store.architecture(), impl_->store.tokenizer(), options, impl_->on_notice);
}

}  // namespace whelp
