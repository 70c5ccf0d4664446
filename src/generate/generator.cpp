#include "generate/generator.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "core/error.h"
#include "formats/messages.h"
#include "generate/prompt.h"
#include "generate/sampler.h"
#include "generate/stop_filter.h"
#include "text/streams.h"
#include "text/utf8.h"

namespace whelp {
namespace {

Sampler make_sampler(const GenerateOptions& options, const Tokenizer& tokenizer) {
  return {{options.temperature, options.top_k, options.top_p, options.seed}, tokenizer.size()};
}

/// The latest tokens of a text, in a decoder. When it holds `limit` of them it starts again from fewer.
///
/// A key-value cache cannot be shifted, because its keys depend on their positions. It starts from three quarters of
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

int64_t check_generation(const GenerateOptions& options, const Tokenizer& tokenizer) {
  if (options.max_tokens < 0) refuse("--max-tokens must be 0 or more, not {}", options.max_tokens);
  for (const std::string& stop : options.stop) {
    if (stop.empty()) refuse("a --stop string cannot be empty");
    if (find_invalid_utf8(stop)) refuse("the --stop string {} is not valid UTF-8", quote(stop));
  }
  make_sampler(options, tokenizer);
  return std::ssize(make_prompt(options, tokenizer).tokens);
}

StateForm state_form_named(std::string_view name) {
  if (name.empty()) return StateForm::none;
  if (name != "f32" && name != "int8") refuse("--state takes f32 or int8, not {}", quote(name));
  return name == "f32" ? StateForm::f32 : StateForm::int8;
}

DecodingForm decoding_form(const GenerateOptions& options, const Architecture& model, int64_t prompt_tokens) {
  DecodingForm form{state_form_named(options.state) == StateForm::int8, options.dense};
  for (const auto& [flag, given] :
       {std::pair{"--state", !options.state.empty()}, {"--dense", options.dense}, {"--no-restart", !options.restart}}) {
    if (given && !model.is_recurrent()) refuse("{} is for a recurrent model, such as BDH; leave it out", flag);
  }
  if (form.dense && form.packed_state) {
    refuse("--dense would repack --state int8 after every token, which rounds small updates away; leave one out");
  }
  if (!model.is_recurrent()) {
    const int64_t tokens = std::max(prompt_tokens + std::min(options.max_tokens, model.context()), kLeastCacheTokens);
    form.cache_tokens = std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens))), model.context());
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
  Prompt prompt = make_prompt(options, *tokenizer_, on_notice);
  Sampler sampler = make_sampler(options, *tokenizer_);
  const int64_t limit = options.restart ? std::min(context_, decoder_->capacity()) : decoder_->capacity();
  SlidingWindow window(*decoder_, limit, recurrent_, on_notice);
  Detokenizer characters(*tokenizer_, options.chat || options.prompt.empty());
  StopFilter filter(prompt.stops);

  Generation result;
  const auto start = std::chrono::steady_clock::now();
  for (bool last = options.max_tokens == 0; !last && !filter.stopped();) {
    const HostTensor logits = window.predict(prompt.tokens);
    const int32_t id = sampler.draw(logits.as<float>());
    prompt.tokens.push_back(id);
    result.ids.push_back(id);

    const bool ends = std::ranges::find(prompt.ends, id) != prompt.ends.end();
    last = ends || std::ssize(result.ids) == options.max_tokens;
    std::string text = ends ? "" : filter.push(characters.push(id));
    if (last) {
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
