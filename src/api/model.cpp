#include "whelp/model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "api/evaluation.h"
#include "api/inference.h"
#include "core/error.h"
#include "io/messages.h"
#include "text/streams.h"
#include "weights/generation_config.h"
#include "weights/model_folder.h"
#include "weights/weights.h"

namespace whelp {
namespace {

ChosenDevice open_device_for(const Architecture& model, const DeviceChoice& choice, const ModelOptions& options,
                             const NoticeCallback& on_notice) {
  check_model_options(options, model);
  ChosenDevice chosen = open_device(choice, on_notice);
  if (chosen.precision.fp8) notify(on_notice, "fp8 is for training steps: the model runs in bf16");
  return chosen;
}

void check_ids(const std::vector<int32_t>& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary) refuse("there is no token {}: ids run from 0 to {}", id, vocabulary - 1);
  }
}

ModelInfo describe(const ModelFolder& folder, const ChosenDevice& chosen, int64_t context,
                   const NoticeCallback& on_notice) {
  const Architecture& model = folder.architecture();
  const Tokenizer& tokenizer = folder.tokenizer();
  return {.architecture = model.config_json().at("model_type").get<std::string>(),
          .parameters = count_elements(parameters_of(model)),
          .vocabulary = tokenizer.size(),
          .context = context,
          .layers = count_tapped_layers(model),
          .can_chat = tokenizer.chat_template() || !tokenizer.roles().ends.empty(),
          .path = folder.path(),
          .device = chosen.device->info().id,
          .precision = std::string(format_as(chosen.precision.dtype)),
          .sampling = sampling_defaults(tokenizer, on_notice)};
}

}  // namespace

class Model::Impl {
 public:
  Impl(const std::filesystem::path& path, const DeviceChoice& choice, const ModelOptions& options,
       NoticeCallback notices)
      : on_notice(std::move(notices)),
        folder(path, hub_notices(on_notice, options.should_stop), options.definition),
        chosen(open_device_for(folder.architecture(), choice, options, on_notice)),
        inference(
            chosen, folder.architecture(), folder.tokenizer(), options,
            [this](Runtime& runtime) { folder.load_weights(runtime); }, on_notice),
        info(describe(folder, chosen, inference.context(), on_notice)) {}

  NoticeCallback on_notice;
  ModelFolder folder;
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
  return impl_->folder.tokenizer().encode(text, encoding).span().ids();
}

std::string Model::detokenize(const std::vector<int32_t>& ids) const {
  check_ids(ids, info().vocabulary);
  Detokenizer characters(impl_->folder.tokenizer(), true);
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
  if (ids.empty() || std::ssize(ids) > info().context) {
    refuse("logits take from 1 token to the context of {}, not {}", info().context, ids.size());
  }
  check_ids(ids, info().vocabulary);
  return impl_->inference.logits(ids, should_stop);
}

Trace Model::trace(const std::vector<int32_t>& ids, int layer, const StopCallback& should_stop) {
  const int64_t most = std::min(info().context, Trace::kMostTokens);
  if (ids.empty() || std::ssize(ids) > most) refuse("a trace takes from 1 to {} tokens, not {}", most, ids.size());
  if (layer < 0 || layer >= info().layers) refuse("the layer must be from 0 to {}, not {}", info().layers - 1, layer);
  Trace trace = impl_->inference.trace(encode({.prompt_ids = ids}), layer, should_stop);
  for (const int32_t id : ids) trace.tokens.emplace_back(impl_->folder.tokenizer().bytes(id));
  return trace;
}

Evaluation Model::eval(const EvalOptions& options) {
  return evaluate(impl_->inference, impl_->folder.architecture(), impl_->folder.tokenizer(), options, impl_->on_notice);
}

}  // namespace whelp
