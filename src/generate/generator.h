#pragma once

#include "generate/decoder.h"
#include "text/tokenizer.h"
#include "whelp/model.h"

namespace whelp {

/// Refuses what Generator::generate would, with no need of a device. Gives the number of the prompt's tokens.
int64_t check_generation(const GenerateOptions& options, const Tokenizer& tokenizer);

/// The options that go into plan_generation. Refuses those that the model has no use for.
DecodingForm decoding_form(const GenerateOptions& options, const Architecture& model, int64_t prompt_tokens = 0);

/// The value of --state. An empty one gives `none`.
StateForm state_form_named(std::string_view name);

/// Continues prompts. Each call starts afresh, so the weights may change in between.
class Generator {
 public:
  /// `plans` are plan_generation's. The runtime already holds the weights, and the tokenizer outlives this.
  Generator(Runtime& runtime, std::span<const Plan> plans, const Architecture& model, const Tokenizer& tokenizer);

  /// The plans have settled `options.state`, `options.dense` and the size of the cache.
  Generation generate(const GenerateOptions& options, const TextCallback& on_text = {},
                      const NoticeCallback& on_notice = {});

 private:
  const Tokenizer* tokenizer_;
  int64_t context_;
  bool recurrent_;
  std::unique_ptr<Decoder> decoder_;
};

}  // namespace whelp
