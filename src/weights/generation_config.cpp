#include "weights/generation_config.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "io/files.h"
#include "io/json.h"
#include "io/messages.h"
#include "text/files/tokenizer_settings.h"

namespace whelp {
namespace {

using nlohmann::json;

/// Settings that would change which token comes next, each with the value that turns it off.
json unsupported_settings() {
  return {{"num_beams", 1},
          {"typical_p", 1},
          {"epsilon_cutoff", 0},
          {"eta_cutoff", 0},
          {"penalty_alpha", 0},
          {"presence_penalty", 0},
          {"frequency_penalty", 0},
          {"no_repeat_ngram_size", 0},
          {"min_length", 0},
          {"min_new_tokens", 0},
          {"bad_words_ids", json::array()},
          {"suppress_tokens", json::array()},
          {"begin_suppress_tokens", json::array()},
          {"sequence_bias", json::array()},
          {"stop_strings", json::array()}};
}

}  // namespace

SamplingDefaults sampling_defaults(const Tokenizer& tokenizer, const NoticeCallback& on_notice) {
  const auto file = tokenizer.info().files.find(kGenerationConfigFile);
  if (file == tokenizer.info().files.end()) return {};
  const json config = parse_json_object(file->second, kGenerationConfigFile);

  const auto leave_out = [&](std::string_view key) {
    if (const json& value = member(config, key); !value.is_null()) {
      notify(on_notice, "{} sets {} to {}, which whelp cannot follow: it generates without", kGenerationConfigFile, key,
             excerpt(value));
    }
  };
  const auto number = [&](std::string_view key, double least, double most) -> std::optional<double> {
    const json& value = member(config, key);
    if (value.is_number() && value.get<double>() >= least && value.get<double>() <= most) return value.get<double>();
    leave_out(key);
    return std::nullopt;
  };

  SamplingDefaults defaults{
      .temperature = number("temperature", 0, std::numeric_limits<float>::max()),
      .top_p = number("top_p", 0, 1),
      .min_p = number("min_p", 0, 1),
      .repetition_penalty = number("repetition_penalty", 1 / kMostRepetitionPenalty, kMostRepetitionPenalty)};
  // vLLM says -1 for all.
  if (const std::optional top_k = number("top_k", -1, std::numeric_limits<int32_t>::max())) {
    defaults.top_k = std::max<int64_t>(static_cast<int64_t>(*top_k), 0);
  }
  if (member(config, "do_sample") == false) defaults.temperature = 0;

  const json unsupported = unsupported_settings();
  for (const auto& [key, off] : unsupported.items()) {
    if (member(config, key) != off) leave_out(key);
  }
  return defaults;
}

void inherit_generation_config(Tokenizer& tokenizer, const std::filesystem::path& base) {
  const std::filesystem::path path = base / kGenerationConfigFile;
  std::error_code missing;
  if (tokenizer.info().files.contains(kGenerationConfigFile) || !std::filesystem::exists(path, missing)) return;
  TokenizerInfo info = tokenizer.info();
  const json config =
      parse_json_object(info.files[kGenerationConfigFile] = read_file(path, kMaxJsonBytes), quote_path(path));
  std::vector<int32_t>& ends = info.roles.ends;
  for (const json& id : member(config, "eos_token_id")) {  // a lone number is a range of one
    const bool is_token = id.is_number_unsigned() && std::cmp_less(id.get<uint64_t>(), tokenizer.size());
    if (is_token && std::ranges::count(ends, id.get<int32_t>()) == 0) ends.push_back(id.get<int32_t>());
  }
  tokenizer.set_info(std::move(info));
}

}  // namespace whelp
