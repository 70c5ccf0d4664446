#include "server/job.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "console.h"
#include "server/access.h"
#include "server/exchange.h"

namespace whelp::app {
namespace {

constexpr int64_t kMostTokens = 32'768;
constexpr int64_t kMostStops = 16;
constexpr size_t kMostStopBytes = 256;
constexpr size_t kMostSaltBytes = 1024;
// These three bound a whole request, whose response is held in memory.
constexpr int64_t kMostChoices = 128;
constexpr int64_t kMostTokensInAll = 131'072;
constexpr int64_t kMostScores = 500'000;

constexpr int64_t kDefaultCompletionTokens = 16;

std::string element(std::string_view list, size_t index) { return fmt::format("{}[{}]", list, index); }

HttpError error_in(const std::string& field, const InputError& error, std::string code) {
  return {400, fmt::format("\"{}\": {}", field, spelled_for_client(error.message())), std::move(code), field};
}

std::optional<uint64_t> read_seed(Fields& fields) {
  const Json* seed = fields.find("seed");
  if (seed == nullptr) return std::nullopt;
  if (seed->is_number_integer()) return seed->get<uint64_t>();  // a negative one wraps
  constexpr int64_t kExact = int64_t{1} << 53;
  return static_cast<uint64_t>(as_integer(*seed, "seed", -kExact, kExact));
}

std::vector<std::string> read_stops(Fields& fields) {
  const Json* given = fields.find("stop");
  if (given == nullptr) return {};
  if (given->is_object() || std::cmp_greater(given->size(), kMostStops)) {
    refuse_value("stop", fmt::format("a string, or a list of at most {}", kMostStops), *given);
  }
  std::vector<std::string> stops;
  for (const Json& stop : *given) {  // a lone value is a range of one
    const size_t bytes = stop.is_string() ? stop.get_ref<const std::string&>().size() : 0;
    if (bytes == 0 || bytes > kMostStopBytes) {
      refuse_value("stop", fmt::format("made of strings of 1 to {} bytes", kMostStopBytes), stop);
    }
    stops.push_back(stop.get<std::string>());
  }
  return stops;
}

std::string read_cache_salt(Fields& fields, const std::string& client) {
  const Json* salt = fields.find("cache_salt");
  if (salt == nullptr) return cache_salt_of(client);
  if (!salt->is_string() || salt->get_ref<const std::string&>().size() > kMostSaltBytes) {
    refuse_value("cache_salt", fmt::format("a string of at most {} bytes", kMostSaltBytes), *salt);
  }
  return cache_salt_of(client, salt->get_ref<const std::string&>());
}

GenerateOptions read_common_options(Fields& fields, const ModelInfo& model, const std::string& client) {
  GenerateOptions options{.cache_salt = read_cache_salt(fields, client), .max_prompt_tokens = model.context};
  options.temperature = fields.number("temperature", 0, 100).value_or(model.sampling.temperature.value_or(1));
  // Clients of other servers say -1 for all.
  if (const std::optional top_k = fields.integer("top_k", -1, std::numeric_limits<int32_t>::max())) {
    options.top_k = std::max<int64_t>(*top_k, 0);
  }
  options.top_p = fields.number("top_p", 0, 1);
  options.min_p = fields.number("min_p", 0, 1);
  options.repetition_penalty = fields.number("repetition_penalty", 0.01, 100);
  options.seed = read_seed(fields);
  options.stop = read_stops(fields);
  options.ignore_end = fields.flag("ignore_eos");
  return options;
}

bool read_stream_usage(Fields& fields) {
  const Json* given = fields.find("stream_options");
  if (given == nullptr) return false;
  Fields options(*given, "stream_options");
  const bool usage = options.flag("include_usage");
  options.skip("include_obfuscation");
  options.finish();
  return usage;
}

/// All that is left after the fields that whelp acts on.
void read_the_rest(Fields& fields, int64_t samples) {
  for (const char* name : {"model", "user", "metadata", "store", "service_tier", "safety_identifier",
                           "prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"}) {
    fields.skip(name);
  }
  for (const char* name : {"presence_penalty", "frequency_penalty"}) fields.expect_off(name, {0});
  for (const char* name : {"tools", "functions"}) fields.expect_off(name, {Json::array()});
  for (const char* name : {"tool_choice", "function_call"}) fields.expect_off(name, {Json("none"), Json("auto")});
  fields.expect_off("logit_bias", {Json::object()});
  fields.expect_off("response_format", {Json::object({{"type", "text"}})});
  fields.expect_off("modalities", {Json::array({"text"})});
  fields.expect_off("suffix", {Json("")});
  fields.expect_off("best_of", {1, samples});
  fields.finish();
}

/// Returns the prompt's length in tokens.
int64_t check_prompt(const GenerateOptions& options, const std::string& field, const Model& model) {
  try {
    return std::ssize(model.encode(options));
  } catch (const ContextExceeded& error) {
    throw error_in(field, error, "context_length_exceeded");
  } catch (const InputError& error) {
    throw error_in(field, error, "invalid_value");
  }
}

void check_totals(const Job& job, int64_t scored_prompt_tokens) {
  const GenerateOptions& options = job.prompts.front();
  const int64_t tokens = job.choices() * options.max_tokens;
  if (tokens > kMostTokensInAll) {
    throw HttpError(400,
                    fmt::format(R"(the choices come to {} tokens, and the limit is {}; lower "max_tokens" or "n")",
                                with_commas(tokens), with_commas(kMostTokensInAll)),
                    "invalid_value", "max_tokens");
  }
  const int64_t scores = (tokens + (job.samples * scored_prompt_tokens)) * (options.alternatives.value_or(-1) + 1);
  if (scores > kMostScores) {
    throw HttpError(400,
                    fmt::format(R"("logprobs" comes to {} values, and the limit is {}; ask for fewer, or fewer tokens)",
                                with_commas(scores), with_commas(kMostScores)),
                    "invalid_value", "logprobs");
  }
}

void set_prompt(GenerateOptions& options, const Json& prompt, const std::string& field, const Model& model) {
  if (prompt.is_string()) {
    options.prompt = prompt.get<std::string>();
    return;
  }
  if (!prompt.is_array() || prompt.empty()) refuse_value(field, "a string or a list of token ids", prompt);
  for (size_t i = 0; i < prompt.size(); ++i) {
    const int64_t id = as_integer(prompt[i], element(field, i), 0, model.info().vocabulary - 1);
    options.prompt_ids.push_back(static_cast<int32_t>(id));
  }
}

void read_completion(Job& job, Fields& fields, GenerateOptions common, const Model& model) {
  const Json& prompt = fields.require("prompt");
  common.max_tokens = fields.integer("max_tokens", 0, kMostTokens).value_or(kDefaultCompletionTokens);
  const auto alternatives = fields.integer("logprobs", 0, GenerateOptions::kMostAlternatives);
  job.logprobs = alternatives.has_value();
  job.echo = fields.flag("echo");
  read_the_rest(fields, job.samples);

  const bool several = prompt.is_array() && !prompt.empty() && !prompt.front().is_number();
  const size_t count = several ? prompt.size() : 1;
  if (std::cmp_greater(count, kMostChoices / job.samples)) {
    throw HttpError(400,
                    fmt::format(R"({} prompts times "n" is more than the limit of {} choices)", count, kMostChoices),
                    "invalid_value", "prompt");
  }
  int64_t scored_tokens = 0;
  for (size_t i = 0; i < count; ++i) {
    const std::string field = several ? element("prompt", i) : "prompt";
    GenerateOptions& options = job.prompts.emplace_back(common);
    set_prompt(options, several ? prompt[i] : prompt, field, model);
    // The text of token ids comes from their scores.
    options.score_prompt = job.echo && (job.logprobs || !options.prompt_ids.empty());
    if (job.logprobs || options.score_prompt) options.alternatives = static_cast<int>(alternatives.value_or(0));
    const int64_t tokens = check_prompt(options, field, model);
    if (options.score_prompt) scored_tokens += tokens;
  }
  check_totals(job, scored_tokens);
}

void check_content(const Json& content, const std::string& field) {
  if (content.is_string()) return;
  if (!content.is_array()) refuse_value(field, "a string or a list of text parts", content);
  for (size_t i = 0; i < content.size(); ++i) {
    Fields part(content[i], element(field, i));
    if (const Json& type = part.require("type"); type != "text") refuse_value(part.path_of("type"), "\"text\"", type);
  }
}

/// It checks what the API adds to the library's rules, and the faults whose field it can name more exactly.
Message read_message(Json given, const std::string& field) {
  Fields fields(given, field);
  if (const std::string role = fields.require_text("role"); role == "tool") {
    refuse_value(fields.path_of("role"), "system, developer, user or assistant", role);
  }
  check_content(fields.require("content"), fields.path_of("content"));
  for (const char* name : {"tool_calls", "annotations"}) {
    fields.expect_off(name, {Json::array()});
    given.erase(name);
  }
  try {
    return parse_message(serialize(given));
  } catch (const InputError& error) {
    throw error_in(field, error, "invalid_value");
  }
}

void read_chat(Job& job, Fields& fields, GenerateOptions options, const Model& model) {
  const Json& messages = fields.require("messages");
  if (!messages.is_array() || messages.empty()) refuse_value("messages", "a list of one or more messages", messages);
  for (size_t i = 0; i < messages.size(); ++i) {
    options.messages.push_back(read_message(messages[i], element("messages", i)));
  }
  if (const Json* variables = fields.find("chat_template_kwargs")) {
    if (!variables->is_object()) refuse_value("chat_template_kwargs", "an object", *variables);
    options.template_variables_json = serialize(*variables);
  }
  const auto max_tokens = fields.integer("max_tokens", 0, kMostTokens);
  const auto max_completion_tokens = fields.integer("max_completion_tokens", 0, kMostTokens);
  const int64_t alternatives = fields.integer("top_logprobs", 0, GenerateOptions::kMostAlternatives).value_or(0);
  job.logprobs = fields.flag("logprobs");
  if (job.logprobs) {
    options.alternatives = static_cast<int>(alternatives);
  } else if (alternatives > 0) {
    throw HttpError(400, R"("top_logprobs" needs "logprobs": true)", "invalid_value", "top_logprobs");
  }
  read_the_rest(fields, job.samples);

  if (!model.info().can_chat) {
    throw HttpError(400, "the model has no chat template and no EOS token, so it cannot chat; use /v1/completions",
                    "invalid_value", "messages");
  }
  const int64_t room = model.info().context - check_prompt(options, "messages", model);
  const int64_t as_many_as_fit = std::clamp<int64_t>(room, 1, std::min(kMostTokens, kMostTokensInAll / job.samples));
  options.max_tokens = max_completion_tokens.value_or(max_tokens.value_or(as_many_as_fit));
  job.prompts.push_back(std::move(options));
  check_totals(job, 0);
}

}  // namespace

Job read_job(Endpoint endpoint, const Json& body, const Model& model, const std::string& client) {
  Fields fields(body);
  Job job{.endpoint = endpoint,
          .samples = fields.integer("n", 1, kMostChoices).value_or(1),
          .stream = fields.flag("stream"),
          .stream_usage = read_stream_usage(fields)};
  const auto read = endpoint == Endpoint::chat ? read_chat : read_completion;
  read(job, fields, read_common_options(fields, model.info(), client), model);
  return job;
}

}  // namespace whelp::app
