#pragma once

#include <cstdint>
#include <vector>

#include "server/json.h"
#include "whelp/model.h"

namespace whelp::app {

enum class Endpoint : uint8_t { completions, chat };

/// What a request in OpenAI's format asks for, checked against the model and the limits.
struct Job {
  Endpoint endpoint = Endpoint::completions;
  /// Each gets `samples` choices, whose seeds count up from its own, if it has one.
  std::vector<GenerateOptions> prompts;
  int64_t samples = 1;
  bool echo = false;
  bool logprobs = false;
  bool stream = false;
  /// A stream ends with the usage.
  bool stream_usage = false;

  [[nodiscard]] int64_t choices() const { return std::ssize(prompts) * samples; }
};

/// `client` is the key that the request came with. It throws HttpError.
Job read_job(Endpoint endpoint, const Json& body, const Model& model, const std::string& client);

}  // namespace whelp::app
