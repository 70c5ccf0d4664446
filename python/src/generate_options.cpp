#include "generate_options.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"

namespace whelp::python {
namespace {

/// It stays unset if the option is not there.
template <typename T>
void read_optional(const nb::dict& options, const char* name, std::optional<T>& value) {
  if (options.contains(name)) read_option(options, name, value.emplace());
}

}  // namespace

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
      throw InputError(Phrase("message " + std::to_string(options.messages.size()) + ": ") + error.message());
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

}  // namespace whelp::python
