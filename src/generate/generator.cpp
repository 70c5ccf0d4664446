#include "generate/generator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/error.h"
#include "formats/messages.h"
#include "generate/sampler.h"
#include "generate/stop_filter.h"
#include "text/utf8.h"

namespace whelp {
namespace {

Sampler make_sampler(const GenerateOptions& options, const Tokenizer& tokenizer) {
  return {{options.temperature, options.top_k, options.top_p, options.seed}, tokenizer.size()};
}

/// A model predicts only from a token, so an empty prompt becomes a line end, or failing that token 0.
std::vector<int32_t> encode_prompt(const std::string& prompt, const Tokenizer& tokenizer) {
  try {
    return tokenizer.encode(prompt.empty() ? "\n" : prompt).span().ids();
  } catch (const UnknownText& unknown) {
    if (prompt.empty()) return {0};
    refuse("the prompt, {}; leave it out", unknown.what());
  }
}

/// The latest tokens of a text, in a decoder. When it holds `limit` of them it starts again from fewer.
///
/// A key-value cache cannot be shifted, because positions are learned and absolute. It starts from three quarters of
/// the context, which costs three tokens of prefill for each one drawn. A recurrent state starts from one quarter, a
/// third of a token for each: a chunk reads every neuron, so its tokens are not much cheaper than those of decoding.
class SlidingWindow {
 public:
  SlidingWindow(Decoder& decoder, int64_t limit, bool recurrent, const NoticeCallback& on_notice)
      : decoder_(decoder),
        limit_(limit),
        kept_(std::max<int64_t>(recurrent ? limit / 4 : limit * 3 / 4, 1)),
        recurrent_(recurrent),
        on_notice_(on_notice) {
    decoder_.reset();
  }

  /// The logits that follow `text`, which has grown since the last call.
  HostTensor predict(std::span<const int32_t> text) {
    int64_t count = std::ssize(text) - seen_;
    if (decoder_.position() + count > limit_) {
      tell_once(std::ssize(text));
      count = seen_ == 0 ? limit_ : kept_;
      decoder_.reset();
    }
    seen_ = std::ssize(text);
    return decoder_.feed(text.last(count));
  }

 private:
  void tell_once(int64_t tokens) {
    if (std::exchange(told_, true)) return;
    notify(on_notice_, "{} the model's context of {}: {}",
           seen_ == 0 ? fmt::format("the prompt's {} tokens exceed", tokens) : "the text has passed", limit_,
           recurrent_
               ? fmt::format("each time it is full, the state restarts from the latest {}; --no-restart keeps it",
                             counted(kept_, "token"))
               : "the window slides, and the model sees only the latest part");
  }

  Decoder& decoder_;
  int64_t limit_;
  int64_t kept_;
  bool recurrent_;
  const NoticeCallback& on_notice_;
  int64_t seen_ = 0;
  bool told_ = false;
};

}  // namespace

void check_generation(const GenerateOptions& options, const Tokenizer& tokenizer) {
  if (options.max_tokens < 0) refuse("--max-tokens must be 0 or more, not {}", options.max_tokens);
  for (const std::string& stop : options.stop) {
    if (stop.empty()) refuse("a --stop string cannot be empty");
    if (find_invalid_utf8(stop)) refuse("the --stop string {} is not valid UTF-8", quote(stop));
  }
  make_sampler(options, tokenizer);
  encode_prompt(options.prompt, tokenizer);
}

StateForm state_form_named(std::string_view name) {
  if (name.empty()) return StateForm::none;
  if (name != "f32" && name != "int8") refuse("--state takes f32 or int8, not {}", quote(name));
  return name == "f32" ? StateForm::f32 : StateForm::int8;
}

DecodingForm decoding_form(const GenerateOptions& options, const Architecture& model) {
  const DecodingForm form{state_form_named(options.state) == StateForm::int8, options.dense};
  for (const auto& [flag, given] :
       {std::pair{"--state", !options.state.empty()}, {"--dense", options.dense}, {"--no-restart", !options.restart}}) {
    if (given && !model.is_recurrent()) refuse("{} is for a recurrent model, such as BDH; leave it out", flag);
  }
  if (form.dense && form.packed_state) {
    refuse("--dense would repack --state int8 after every token, which rounds small updates away; leave one out");
  }
  return form;
}

Generator::Generator(Runtime& runtime, std::span<const Plan> plans, const Architecture& model,
                     const Tokenizer& tokenizer)
    : tokenizer_(&tokenizer),
      context_(model.context()),
      recurrent_(model.is_recurrent()),
      decoder_(make_decoder(runtime, plans, model)) {}

Generation Generator::generate(const GenerateOptions& options, const TextCallback& on_text,
                               const NoticeCallback& on_notice) {
  check_generation(options, *tokenizer_);
  std::vector<int32_t> tokens = encode_prompt(options.prompt, *tokenizer_);
  if (options.prompt.empty()) {
    notify(on_notice, "the prompt is empty, so the model starts from {}", quote(tokenizer_->bytes(tokens.front())));
  }
  Sampler sampler = make_sampler(options, *tokenizer_);
  SlidingWindow window(*decoder_, options.restart ? context_ : decoder_->capacity(), recurrent_, on_notice);
  StreamDecoder characters;
  StopFilter filter(options.stop);

  Generation result;
  const auto start = std::chrono::steady_clock::now();
  while (std::ssize(result.ids) < options.max_tokens && !filter.stopped()) {
    const HostTensor logits = window.predict(tokens);
    const int32_t id = sampler.draw(logits.as<float>());
    tokens.push_back(id);
    result.ids.push_back(id);

    std::string text = filter.push(characters.push(tokenizer_->bytes(id)));
    if (std::ssize(result.ids) == options.max_tokens) {
      text += filter.push(characters.finish());
      text += filter.finish();
    }
    result.text += text;
    if (on_text && !on_text(text)) break;
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (!result.ids.empty()) result.tokens_per_s = static_cast<double>(result.ids.size()) / seconds.count();
  return result;
}

}  // namespace whelp
