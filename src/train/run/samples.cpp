#include "train/run/samples.h"

#include <algorithm>

#include "core/error.h"
#include "infer/prompt.h"

namespace whelp {
namespace {

/// Empty if the first row has labels from its start.
std::string first_prompt(const Examples& rows, const Tokenizer& tokenizer) {
  const Batch batch = rows.evaluation_batch(1, 0);
  const auto first_label = std::ranges::find_if(batch.targets, [](int32_t target) { return target != kIgnored; });
  if (first_label == batch.targets.begin() || first_label == batch.targets.end()) return {};
  std::span ids = std::span(batch.tokens).first(first_label - batch.targets.begin() + 1);
  // Generation puts these in front again.
  const std::vector<int32_t>& first = tokenizer.roles().first;
  if (std::ranges::mismatch(first, ids).in1 == first.end()) ids = ids.subspan(first.size());
  std::string prompt;
  for (const int32_t id : ids) prompt += tokenizer.bytes(id);
  if (tokenizer.drops_first_space() && prompt.starts_with(' ')) prompt.erase(0, 1);
  return prompt;
}

}  // namespace

GenerateOptions sample_options(const Settings& settings, const TrainingData& data, const Examples& validation) {
  GenerateOptions options{.max_tokens = settings.sample_tokens, .seed = static_cast<uint64_t>(settings.seed)};
  if (data.has_chats() && !settings.sample_prompt.empty()) {
    options.messages = {{"user", settings.sample_prompt}};
    if (!settings.system.empty()) options.messages.insert(options.messages.begin(), {"system", settings.system});
  } else {
    options.prompt = settings.sample_prompt;
  }
  if (settings.sample_every == 0) return options;
  try {
    static_cast<void>(PromptBuilder(data.tokenizer()).build(options));
  } catch (const InputError& error) {
    refuse("sample_prompt: {}", error);
  }
  if (settings.sample_prompt.empty() && data.has_rows()) options.prompt = first_prompt(validation, data.tokenizer());
  return options;
}

}  // namespace whelp
